"""Steps and models as the tables that the compiled kernels run."""

from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import orjson

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.blocks import pack
from tokcli.kernels.scan_tables import plain_scanner, run_scanner, scanner
from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.models.unigram import Unigram
from tokcli.models.word_level import WordLevel
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.added_tokens import FindTokens
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.pipeline.presets import GPT4_PATTERN, GPT4O_PATTERN, LLAMA3_PATTERN, QWEN2_PATTERN
from tokcli.pipeline.rewrites import NormalForm, Rewrite
from tokcli.pipeline.steps import GAP, MATCH, ByteLevel, Prefix, Replace, Split, Step, Strip
from tokcli.pipeline.superwords import phases_of
from tokcli.pipeline.vocab_split import VocabSplit
from tokcli.text import unicode
from tokcli.text.byte_alphabet import ALPHABET, to_bytes, to_text, unspell

_NO_ID = 0xFFFFFFFF
_SPELLED = frozenset(ALPHABET)


class _SplitStyle(NamedTuple):
    """How one of the usual patterns differs from the others, for the kernel that runs them on bit masks."""

    splits_on_lines: bool  # it is of GPT-4's family, not GPT-2's
    splits_on_case: bool
    has_end_rule: bool  # white space at the end of the text has a rule of its own
    most_digits: int


_QUICK_SPLITS = {
    GPT2_PATTERN: _SplitStyle(False, False, False, 0),
    GPT4_PATTERN: _SplitStyle(True, False, True, 3),
    GPT4O_PATTERN: _SplitStyle(True, True, False, 3),
    LLAMA3_PATTERN: _SplitStyle(True, False, False, 3),
    QWEN2_PATTERN: _SplitStyle(True, False, False, 1),
}


def lower_steps(steps: list[Step]) -> "list[native.Stage] | None":
    """Return the kernels' stages for these steps, or None if one of them has to run in Python."""
    if not is_native():
        return None
    stages = []
    start_has_moved = False
    for step in steps:
        # The kernel knows a document's start only as the start of its first piece.
        if isinstance(step, Prefix) and step.only_first and start_has_moved:
            return None
        start_has_moved |= not isinstance(step, FindTokens | Prefix | NormalForm)
        if (stage := _lower_step(step)) is None:
            return None
        stages.append(stage)
    return stages


def _lower_step(step: Step) -> "native.Stage | None":
    spaces = unicode.chars("white_space").edges
    if isinstance(step, FindTokens):
        tokens = [(id_, t.single_word, t.lstrip, t.rstrip, t.special) for id_, t in step.tokens.values()]
        places = {spelling: place for place, spelling in enumerate(step.tokens)}
        return native.FindTokens(places, tokens, step.literal_special, spaces, unicode.chars("word").edges)
    if isinstance(step, Rewrite):
        sets = step.changes.edges, step.joiners.edges, step.leaders.edges
        ascii_results = [step.rewrite(chr(point)) for point in range(128)]
        return native.Rewrite(*sets, ascii_results, partial(_rewritten, step), partial(_tracked, step))
    if isinstance(step, Prefix):
        return native.Prefix(step.text, step.unless_before, step.only_first)
    if isinstance(step, Strip):
        return native.Strip(spaces, step.left, step.right)
    if isinstance(step, ByteLevel):
        return native.ByteLevel(list(ALPHABET))
    if isinstance(step, Replace) and (automaton := step.pattern.automaton_after_start):
        return native.ReplaceStart(plain_scanner(automaton), step.content)
    if isinstance(step, Replace) and (finder := scanner(step.pattern.any_automaton)):
        return native.Replace(finder, step.content)
    if isinstance(step, Split):
        return _lower_split(step, None)
    return _lower_split(step.after, step) if isinstance(step, VocabSplit) else None


def _rewritten(step: Rewrite, cluster: bytes) -> bytes:
    return to_bytes(step.rewrite(to_text(cluster)))


def _tracked(step: Rewrite, cluster: bytes) -> bytes:
    """Give each byte of the rewritten cluster, with the first and the last of the cluster's bytes that it came from."""
    text = to_text(cluster)
    piece = step.track(Piece(text, list(pairwise(accumulate(map(len, map(to_bytes, text)), initial=0)))))
    chars = zip(map(to_bytes, piece.text), piece.spans or (), strict=True)
    return pack(number for data, (start, end) in chars for byte in data for number in (byte, start, end - 1))


def _lower_split(split: Split | None, vocab_split: VocabSplit | None) -> "native.Stage | None":
    if split is None:
        assert vocab_split
        return native.Split(_vocab_scanner(None, vocab_split), [True, True])
    if split.pattern.between_matches and not split.joined and GAP in split.kept:
        split = Split(split.pattern.between_matches)  # The scanners know no empty matches.
    runs = None if split.joined else split.pattern.runs
    if not (finder := (runs and run_scanner(runs)) or scanner(split.pattern.any_automaton, split.joined)):
        return None
    general = native.Split(
        _vocab_scanner(finder, vocab_split) if vocab_split else finder, [kind in split.kept for kind in (MATCH, GAP)]
    )
    style = _QUICK_SPLITS.get(split.pattern.source or "")
    # These patterns leave no gaps, so only what becomes of matches counts.
    if style and (automaton := split.pattern.automaton) and MATCH in split.kept and (MATCH, MATCH) not in split.joined:
        return native.QuickSplit(general, plain_scanner(automaton), *style)
    return general


def _vocab_scanner(first: "native.Scanner | None", step: VocabSplit) -> "native.Scanner":
    model, alphabet = step.model, list(map(ord, ALPHABET)) if step.is_spelled else []

    def make() -> bytes:
        return native.adjacent_pairs(model.vocab, _whole_words(model), alphabet, step.marker)

    return native.VocabScanner(first, model.derived(f"adjacent {step.is_spelled} {step.marker}".encode(), make))


def _lower_bpe(model: Bpe, whole_words: dict[str, int]) -> "native.Model":
    merges = model.merge_ids.tobytes()
    return native.Bpe(
        _symbols(model),
        merges,
        model.derived(b"merges", lambda: native.merge_table(merges, set(model.hidden_ids))),
        whole_words,
        model.unk_id,
        _byte_ids(model),
        model.prefix,
        model.suffix,
        model.unk_token is not None,
        model.fuse_unk,
    )


def _whole_words(model: Bpe) -> dict[str, int]:
    """Return the tokens for which ignore_merges matters: those that the merges do not make of their own text."""

    def make() -> bytes:
        return orjson.dumps(native.unreachable_tokens(_lower_bpe(model, {}), model.pieces))

    return dict(orjson.loads(model.derived(b"whole words", make))) if model.ignore_merges else {}


def lower_model(model: Model) -> "native.Model | None":
    if not is_native():
        return None
    if isinstance(model, Bpe):
        return _lower_bpe(model, _whole_words(model))
    if isinstance(model, WordPiece):
        return native.WordPiece(model.pieces, model.unk_id, model.prefix, min(model.max_word_length, _NO_ID))
    if isinstance(model, Unigram):
        return native.Unigram(
            model.pieces, model.scores, model.unk_score, model.unk_id, _byte_ids(model), model.is_single_precision
        )
    if isinstance(model, WordLevel):
        return native.WordLevel(model.pieces, model.unk_id)
    return None


class CompiledPhases(NamedTuple):
    """The stages and the two models that encode a superword tokenizer."""

    before_cache: "list[native.Stage]"
    after_cache: "list[native.Stage]"
    early: "native.Model"
    late: "native.Model"


def lower_phases(steps: list[Step], model: Model) -> CompiledPhases | None:
    """Return the tables that run a superword tokenizer in two phases, if this is one."""
    if not (phases := phases_of(steps, model)) or not (
        stages := lower_steps([*steps[:-1], phases.word_split, steps[-1]])
    ):
        return None
    assert isinstance(model, Bpe)
    whole = {token: id_ for token, id_ in _whole_words(model).items() if _SPELLED.issuperset(token)}
    end_chunks = native.EndChunks(list(map(unspell, whole)), list(whole.values()))
    early, late = lower_model(phases.early), lower_model(phases.late)
    assert early and late
    return CompiledPhases([*stages[:-2], end_chunks, stages[-2]], stages[-1:], early, late)


def _byte_ids(model: Bpe | Unigram) -> list[int]:
    return [_NO_ID if id_ is None else id_ for id_ in model.byte_ids()] if model.byte_fallback else []


def _symbols(model: Bpe) -> list[tuple[int, int, int]]:
    """Return each character's id for each place in a word: 1 is added past the start, and 2 at the end."""
    longest = len(model.prefix) + 1 + len(model.suffix)
    short = native.short_tokens(model.short_pieces(longest), longest, "")
    affixes = [("", ""), (model.prefix, ""), ("", model.suffix), (model.prefix, model.suffix)]
    if longest == 1:  # With no affixes, a character has one id wherever it stands.
        return [(ord(token), place, id_) for token, id_ in short.items() if token for place in range(len(affixes))]
    found = {
        (prefix, suffix): [
            (ord(token[len(prefix)]), id_)
            for token, id_ in short.items()
            if len(token) == len(prefix) + 1 + len(suffix) and token.startswith(prefix) and token.endswith(suffix)
        ]
        for prefix, suffix in set(affixes)
    }
    return [(point, place, id_) for place, pair in enumerate(affixes) for point, id_ in found[pair]]
