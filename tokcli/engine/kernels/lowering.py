"""Steps and models as the tables that the compiled kernels run.

An automaton becomes two machines that find its matches without ever backing up, for src/stages/scanner.hpp. The first
reads the text backwards, and so knows at each character which attempts can still end in a match. The second reads those
findings forwards, and ends a match as soon as its attempt has nothing more to gain.
"""

import sys
from collections.abc import Collection
from functools import partial
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import orjson

from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.kernels.blocks import pack
from tokcli.engine.models.base import Model, WordLevel
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.added_tokens import FindTokens
from tokcli.engine.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.engine.pipeline.presets import (
    GPT4_PATTERN,
    GPT4O_PATTERN,
    LLAMA3_PATTERN,
    QWEN2_PATTERN,
    QWEN35_PATTERN,
    TEKKEN_PATTERN,
)
from tokcli.engine.pipeline.rewrites import NormalForm, Rewrite
from tokcli.engine.pipeline.stages import VocabSplit, phases_of
from tokcli.engine.pipeline.steps import GAP, MATCH, ByteLevel, Piece, Prefix, Replace, Split, Step, Strip
from tokcli.engine.text import unicode
from tokcli.engine.text.automaton import DEAD, START, Automaton, LookaheadAutomaton
from tokcli.engine.text.byte_alphabet import ALPHABET, to_bytes, to_text, unspell
from tokcli.engine.text.unicode import CharSet

_MAX_CLASSES, _MAX_BACKWARD_STATES = 127, 256
_CUT = 128  # added to a forward state where a part begins
# The forward states are 0 at the start, and else the automaton's plus one, so 1 is a gap.

# At one byte: a bit for each state that can still reach a match, and where each state goes if that is worthwhile.
# Inside a character nothing moves, which is None. Last comes the state of the machine that settles long lookaheads.
_Outlook = tuple[int, tuple[int, ...] | None, int]
_Table = list[bytes]  # by state, then by symbol

_NO_ID = 0xFFFFFFFF
_SPELLED = frozenset(ALPHABET)


def scanner(
    automaton: "Automaton | LookaheadAutomaton | None", joined: Collection[tuple[bool, bool]] = ()
) -> "native.Scanner | None":
    """`joined` has the kinds of neighbours that make one part. None says that no scanner can run the pattern."""
    if automaton is None:
        return None
    partition = automaton.partition
    if found := _backward(automaton):
        outlooks, backward = found
        forward = _forward(outlooks, len(automaton.moves), {(GAP, GAP), *joined})
        return native.TwoWayScanner(partition.starts, partition.classes, backward, forward)
    return plain_scanner(automaton, joined) if isinstance(automaton, Automaton) else None


def run_scanner(runs: list[tuple[CharSet, bool]]) -> "native.Scanner | None":
    """In the kernel, class 0 matches nothing, class 1 matches a character at a time, and the others match runs."""
    if len(runs) > _MAX_CLASSES:
        return None
    classes = {0: 0} | {end: 0 for chars, _ in runs for end in chars.edges[1::2] if end <= sys.maxunicode}
    for number, (chars, is_run) in enumerate(runs, 2):
        classes |= dict.fromkeys(chars.edges[::2], number if is_run else 1)
    starts = sorted(classes)
    return native.RunScanner(starts, [classes[start] for start in starts])


def plain_scanner(automaton: Automaton, joined: Collection[tuple[bool, bool]] = ()) -> "native.PlainScanner":
    moves = [move.state * 2 + move.accepts for row in automaton.moves for move in row]
    is_joined = [pair in joined for pair in product((MATCH, GAP), repeat=2)]
    return native.PlainScanner(automaton.partition.starts, automaton.partition.classes, moves, is_joined)


def _backward(automaton: "Automaton | LookaheadAutomaton") -> tuple[list[_Outlook], _Table] | None:
    """Its symbols are the classes, and then one for the inside of a character. None if a byte cannot hold a state."""
    if automaton.partition.size > _MAX_CLASSES or len(automaton.moves) >= _CUT:
        return None
    *columns, at_end = (
        ([move.state for move in moves], sum(move.accepts << state for state, move in enumerate(moves)))
        for moves in zip(*automaton.moves, strict=True)
    )
    steps = [[(0, at) for at in range(len(columns))]] if isinstance(automaton, Automaton) else automaton.backward
    outlooks: list[_Outlook] = [(at_end[1], None, 0)]
    numbers = {outlooks[0]: 0}
    rows: dict[tuple[int, int], list[int]] = {}
    for hopeful, _, ahead in outlooks:
        if (hopeful, ahead) in rows:
            continue
        row: list[_Outlook] = [(*_before(hopeful, *columns[at]), state) for state, at in steps[ahead]]
        row.append((hopeful, None, ahead))
        for outlook in row:
            if numbers.setdefault(outlook, len(outlooks)) == len(outlooks):
                outlooks.append(outlook)
        if len(outlooks) > _MAX_BACKWARD_STATES:
            return None
        rows[hopeful, ahead] = [numbers[outlook] for outlook in row]
    return outlooks, [bytes(rows[hopeful, ahead]) for hopeful, _, ahead in outlooks]


def _before(hopeful: int, targets: list[int], accepting: int) -> tuple[int, tuple[int, ...]]:
    worthwhile = tuple([target if hopeful >> target & 1 else DEAD for target in targets])
    return accepting | sum([1 << state for state, target in enumerate(worthwhile) if target]), worthwhile


def _forward(outlooks: list[_Outlook], states: int, joined: set[tuple[bool, bool]]) -> _Table:
    """Its symbols are the backward machine's states. A state with `_CUT` added moves as it does without."""
    columns = []
    for _, targets, _ in outlooks:
        if targets is None:
            columns.append(list(range(states + 1)))
            continue
        begun, kind = targets[START] + 1, MATCH if targets[START] else GAP
        after_gap, after_match = (begun + _CUT * ((left, kind) not in joined) for left in (GAP, MATCH))
        columns.append([begun, after_gap, *(target + 1 if target else after_match for target in targets[1:])])
    return list(map(bytes, zip(*columns, strict=True)))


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
    QWEN35_PATTERN: _SplitStyle(True, False, False, 1),
    TEKKEN_PATTERN: _SplitStyle(True, True, False, 1),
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
    style = _QUICK_SPLITS.get(split.pattern.source or "") if hasattr(native, "QuickSplit") else None
    # These patterns leave no gaps, so only what becomes of matches counts.
    if style and (automaton := split.pattern.automaton) and MATCH in split.kept and (MATCH, MATCH) not in split.joined:
        return native.QuickSplit(
            plain_scanner(automaton), _vocab_scanner(None, vocab_split) if vocab_split else None, *style
        )
    runs = None if split.joined else split.pattern.runs
    if not (finder := (runs and run_scanner(runs)) or scanner(split.pattern.any_automaton, split.joined)):
        return None
    return native.Split(
        _vocab_scanner(finder, vocab_split) if vocab_split else finder, [kind in split.kept for kind in (MATCH, GAP)]
    )


def _vocab_scanner(first: "native.Scanner | None", step: VocabSplit) -> "native.VocabScanner":
    model, alphabet = step.model, list(map(ord, ALPHABET)) if step.is_spelled else []

    def make() -> bytes:
        return native.adjacent_pairs(model.vocab, _whole_words(model), alphabet, step.marker)

    return native.VocabScanner(first, model.derived(f"adjacent {step.is_spelled} {step.marker}".encode(), make))


def _lower_bpe(model: Bpe, whole_words: dict[str, int]) -> "native.Bpe":
    merges = model.merge_ids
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


def _whole_bytes(model: Bpe) -> dict[bytes, int]:
    return {unspell(token): id_ for token, id_ in _whole_words(model).items() if _SPELLED.issuperset(token)}


def lower_for_bytes(model: Bpe) -> "native.Model":
    """Return what does the work of ByteLevel and then of a model that has a token for each byte, and no affixes."""
    merging, byte_ids = _lower_bpe(model, {}), [model.id_of(char) or 0 for char in ALPHABET]
    units = model.derived(b"units", lambda: native.byte_units(merging, model.merge_ids, byte_ids))
    return native.ByteBpe(merging, byte_ids, units, _whole_bytes(model))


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
    early: "native.Model"
    late: "native.Model"


def lower_phases(steps: list[Step], model: Model) -> CompiledPhases | None:
    """Return the tables that run a superword tokenizer in two phases, if this is one."""
    if not (phases := phases_of(steps, model)) or not (stages := lower_steps([*steps[:-1], phases.word_split])):
        return None
    assert isinstance(model, Bpe)
    stages.insert(-1, native.EndChunks(_whole_bytes(model)))
    return CompiledPhases(stages, lower_for_bytes(phases.early), _lower_bpe(phases.late, {}))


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
