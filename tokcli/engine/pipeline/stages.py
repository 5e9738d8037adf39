"""Where the word cache goes: the steps before it run on all the text, those after it on new words.

Words are split wherever no token could span the place, and so no merge of BPE either. The parts repeat far more often
than long words do, so the word cache has their ids. That matters for Chinese and Japanese, and for SentencePiece's BPE,
which has no split of its own.

Superword BPE runs in two phases, so that the word cache works for it too. Such a tokenizer hands its model whole
phrases, or *chunks*, which hardly repeat. But none of its early merges spans the start of a word. Since the merge of
lowest rank always comes first, a chunk reaches the same state as its words do by themselves under the early merges.
That state comes from the cache, and only the late merges see the whole chunk.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

from tokcli.engine.models.base import Model
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.pipeline.added_tokens import FindTokens
from tokcli.engine.pipeline.rewrites import CharMap
from tokcli.engine.pipeline.steps import ByteLevel, Piece, Prefix, Split, Step, run_steps, stream_steps
from tokcli.engine.text.byte_alphabet import ALPHABET, to_bytes, to_text, unspell
from tokcli.engine.text.pattern import Pattern
from tokcli.engine.text.pattern_tree import Chars, Concat, Either, Repeat
from tokcli.engine.text.unicode import EVERYTHING, CharSet

_PROBE = "one two six"

_CHARACTER = re.compile(rb".[\x80-\xbf]*", re.DOTALL)  # or the part of one that a token holds
_EDGE = b"\0"

_SPACE = ALPHABET[ord(" ")]
_WHITE_SPACE = frozenset(ALPHABET[byte] for byte in b" \t\n\v\f\r")


class Stages(NamedTuple):
    """A pipeline's steps, divided into those before the word cache and those after it."""

    before_cache: list[Step]
    after_cache: list[Step]

    @property
    def depends_on_document_start(self) -> bool:
        return any(map(_depends_on_document_start, self.before_cache))

    def words(self, text: str, *, resumes: bool = False) -> Iterable[Piece]:
        lead = int(self.depends_on_document_start and not resumes)
        return stream_steps(self.before_cache, Piece(text, lead=lead, resumes=resumes))

    def refine(self, word: str) -> list[str]:
        return [piece.text for piece in run_steps(self.after_cache, Piece(word))]


def divide(steps: list[Step], model: Model | None) -> Stages:
    """Divide after the first split that parts words at spaces.

    Where none does, `model` may allow one more. Any division gives the same ids; this one is quick.
    """
    fixed = [at for at, step in enumerate(steps) if isinstance(step, FindTokens) or _depends_on_document_start(step)]
    pieces = [Piece(_PROBE, lead=1)]
    for at, step in enumerate(steps):
        if not isinstance(step, FindTokens):
            pieces = [result for piece in pieces for result in _probe(step, piece)]
        if isinstance(step, Split) and len(pieces) >= 3 and at > max(fixed, default=-1):
            return Stages(steps[: at + 1], steps[at + 1 :])
    split = _split_between_tokens(model, unsplit_marker(steps)) if isinstance(model, Bpe) else None
    return Stages([*steps, split] if split else steps, [])


def _probe(step: Step, piece: Piece) -> list[Piece]:
    """Apply a step to the probe. A split uses the automaton that the kernels need anyway, and compiles nothing more."""
    if not (isinstance(step, Split) and (automaton := step.pattern.automaton)):
        return run_steps([step], piece)
    words = step.words(automaton.spans(piece.text, 0), 0, len(piece.text))
    return [piece.slice(start, end) for start, end in words if start < end]


def unsplit_marker(steps: list[Step]) -> str:
    """Return what stands for a space in a pipeline that does not part words at spaces; else nothing."""
    pieces = run_steps([step for step in steps if not isinstance(step, FindTokens)], Piece(_PROBE, lead=1))
    return pieces[0].text.partition("two")[2][:1] if len(pieces) == 1 else ""


def _depends_on_document_start(step: Step) -> bool:
    return isinstance(step, Prefix) and step.only_first


def _split_between_tokens(model: Bpe, marker: str) -> Split | None:
    """Split before the space marker wherever no token could span the place, and so no merge either.

    SentencePiece-style BPE has no pre-tokenizer, and would otherwise see each document as one word.
    """
    if not marker or marker not in model.pieces or model.prefix or model.suffix or model.ignore_merges:
        return None
    spanning = [token for token in model.vocab if token.find(marker, 1) > 0]
    binding = {marker} | {token[at - 1] for token in spanning for at in range(1, len(token)) if token[at] == marker}
    # An unknown character stands for something else, or for nothing, so the vocabulary cannot speak for it.
    stand_ins = [model.unk_token or "", ">" * model.byte_fallback]
    binds = CharSet.of(binding)
    if model.unk_token is None or any(token[-1:] in binding for token in stand_ins):
        binds |= ~CharSet.of(token for token in model.pieces if len(token) == 1)
    loners, markers = _loners(model) - CharSet.of(marker), Repeat(Chars(CharSet.of(marker)), 0, None)
    inner = ~(loners | CharSet.of(marker))
    first = Either((Concat((Chars(binds), markers)), Chars(EVERYTHING)))
    rest = Either((Concat((Chars(binds & inner), markers)), Chars(inner)))
    return Split(Pattern(Either((Chars(loners), Concat((first, Repeat(rest, 0, None)))))))


def _loners(model: Bpe) -> CharSet:
    """ASCII characters that take part in no merge, as line ends and digits often do. Each can be a word."""
    byte_ids = model.byte_ids()
    falls_back = model.byte_fallback and None not in byte_ids  # so no unknown token is ever held back
    ids = {chr(byte): model.pieces.get(chr(byte), byte_ids[byte] if falls_back else None) for byte in range(128)}
    merging = {None, *model.merge_ids}
    return CharSet.of(char for char, id_ in ids.items() if id_ not in merging)


class VocabSplit(Step):
    """The step that splits between any two characters that stand side by side in no token."""

    def __init__(self, model: Bpe, after: Split | None, *, is_spelled: bool, marker: str = "") -> None:
        """`after` runs first. `marker` is what a space is going to become."""
        self.model, self.after, self.is_spelled, self.marker = model, after, is_spelled, marker

    def apply(self, piece: Piece) -> Iterator[Piece]:
        for word in self.after.apply(piece) if self.after else [piece]:
            cuts = (at for at, pair in enumerate(pairwise(map(to_bytes, word.text)), 1) if self._parts(*pair))
            yield from (word.slice(start, end) for start, end in pairwise((0, *cuts, len(word.text))))

    def _parts(self, left: bytes, right: bytes) -> bool:
        if (left[-1], right[0]) in self._adjacent_pairs:
            return False
        if _is_wide(left) and _is_wide(right):
            edges = (_wide_key(_EDGE, right), _wide_key(left, _EDGE)) if self._edges else ()
            keys = _wide_key(left, right), *edges
            return len(left) == len(right) and self._adjacent_pairs.isdisjoint(keys) and self._edges.isdisjoint(keys)
        return not self.after and (left.isascii() or right.isascii()) and not 0x80 <= right[0] < 0xC0

    @cached_property
    def _edges(self) -> set[int]:
        """Under ignore_merges, no part of a word may spell a token that the merges do not make."""
        if not self.model.ignore_merges:
            return set()
        plain = self.model.with_vocab(self.model.vocab)
        plain.ignore_merges = False
        whole = (
            token for token, id_ in plain.pieces.items() if token and plain.tokenize(token) != [(id_, 0, len(token))]
        )
        texts = [to_text(unspell(token)) for token in whole]
        pairs = [(_EDGE, to_bytes(text[0])) for text in texts] + [(to_bytes(text[-1]), _EDGE) for text in texts]
        return {_wide_key(*pair) for pair in pairs if any(map(_is_wide, pair))}

    @cached_property
    def _adjacent_pairs(self) -> set[tuple[int, int] | int]:
        """This holds a hash for two whole characters of several bytes, and else the two bytes that touch."""
        spellings = {to_bytes(self.marker): [to_bytes(self.marker), b" "]}
        tokens = map(unspell if self.is_spelled else to_bytes, self.model.vocab)
        pairs = {pair for token in tokens for pair in pairwise(_CHARACTER.findall(token))}
        return {
            _wide_key(left, right) if _is_wide(left) and _is_wide(right) else (left[-1], right[0])
            for pair in pairs
            for left, right in product(*(spellings.get(char, [char]) for char in pair))
        }


def _is_wide(char: bytes) -> bool:
    return len(char) > 1 and len(to_text(char)) == 1


def _wide_key(left: bytes, right: bytes) -> int:
    """Pairs that share a key are all kept together, which costs a little speed and changes no id."""
    return int.from_bytes(left + right, "little") * 0x9E3779B97F4A7C15 % (1 << 64) >> 45


def with_vocab_split(steps: list[Step], model: Model) -> Stages | None:
    """Return the steps with a `VocabSplit` before the cache, where the model is sure to give the same ids."""
    if not isinstance(model, Bpe) or model.prefix or model.suffix:
        return None
    before_cache, after_cache = divide(steps, None)
    # An unknown character is dropped or fused, after which its neighbours might merge; so none may be unknown.
    if [type(step) for step in after_cache] == [ByteLevel] and isinstance(split := before_cache[-1], Split):
        is_whole = None not in map(model.id_of, ALPHABET) and model.hidden.isdisjoint(ALPHABET)
        return (
            Stages([*before_cache[:-1], VocabSplit(model, split, is_spelled=True)], after_cache) if is_whole else None
        )
    byte_ids = set(model.byte_ids()) if model.byte_fallback else {None}
    if (
        after_cache
        or model.ignore_merges
        or None in byte_ids
        or not byte_ids.isdisjoint(model.merge_ids)
        or (before_cache and isinstance(before_cache[-1], Split))
    ):
        return None
    last = before_cache[-1] if before_cache else None
    if isinstance(last, CharMap) and last.changes == CharSet.of(" ") and len(marker := last.rewrite(" ")) == 1:
        return Stages([*before_cache[:-1], VocabSplit(model, None, is_spelled=False, marker=marker)], [last])
    return Stages([*before_cache, VocabSplit(model, None, is_spelled=False)], [])


class Phases(NamedTuple):
    """A superword model as two: the early merges, which stay within words, and the late ones."""

    early: Bpe
    late: Bpe

    @property
    def word_split(self) -> VocabSplit:
        return split_for(self.early)


def split_for(model: Bpe) -> VocabSplit:
    """Return the step that cuts bytes wherever none of this byte-level model's tokens could span the place."""
    return VocabSplit(model, None, is_spelled=True)


def phases_of(steps: list[Step], model: Model) -> Phases | None:
    """Divide the merges, if the steps end in ByteLevel and leave the words of a phrase together."""
    if not (steps and isinstance(steps[-1], ByteLevel) and spells_every_byte(model) and unsplit_marker(steps)):
        return None
    assert isinstance(model, Bpe)
    merges, tokens = model.merge_ids, model.tokens  # Each merge is three ids: left, right and result.
    pairs = list(zip(merges[::3], merges[1::3], strict=True))
    if len(set(pairs)) < len(pairs):  # A pair that is listed twice has only its later rank.
        return None
    count = next(
        (at for at, (left, right) in enumerate(pairs) if _joins_words(tokens[left], tokens[right])), len(pairs)
    )
    early_merges, late_merges = merges[: 3 * count], merges[3 * count :]
    early_vocab = {char: model.vocab[char] for char in ALPHABET} | {tokens[id_]: id_ for id_ in early_merges[2::3]}
    early = model.with_merges(early_vocab, early_merges)
    early.ignore_merges = False
    # In a list that is out of order, a late merge can make a token that an early one is waiting for.
    is_in_order = set(late_merges[2::3]).isdisjoint(early_merges)
    late = early.with_merges(early_vocab, late_merges if is_in_order else merges)
    return Phases(early, late)


def spells_every_byte(model: Model) -> bool:
    """Only then does a part of a word start from the same symbols as it does within the word."""
    if not isinstance(model, Bpe) or model.prefix or model.suffix or model.hidden:
        return False
    return all(char in model.vocab for char in ALPHABET)


def _joins_words(left: str, right: str) -> bool:
    return right.startswith(_SPACE) and left[-1:] not in _WHITE_SPACE
