"""Where the word cache goes: the steps before it run on all the text, those after it on new words."""

from collections.abc import Iterable
from typing import NamedTuple

from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.pipeline.added_tokens import FindTokens
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.steps import Prefix, Split, Step, run_steps, stream_steps
from tokcli.text.charset import EVERYTHING, CharSet
from tokcli.text.pattern import Pattern
from tokcli.text.pattern_tree import Chars, Concat, Either, Repeat

_PROBE = "one two six"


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
