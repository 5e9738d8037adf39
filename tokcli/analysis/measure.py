"""The task that measures several tokenizers on a block, and the sums of its results over a corpus.

One measure is bits per byte of held-out text, under a bigram model of its tokens with interpolated modified Kneser-Ney
smoothing. Unlike a count of tokens, this also says how hard the tokens are to predict, and it needs no GPU.
"""

from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.analysis.tally import Tally, TextCounts
from tokcli.corpus.blocks import Block, ParsedBlock, Totals
from tokcli.corpus.losses import Location
from tokcli.engine.decoder import RowDecoder
from tokcli.engine.encoder import Encoder, EncoderPlan
from tokcli.engine.kernels.blocks import Documents, unpack
from tokcli.engine.kernels.rows import Rows
from tokcli.engine.kernels.text_counts import SEPARATOR, count_changed, count_text
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.spec import Json
from tokcli.engine.pipeline.steps import white_space
from tokcli.engine.text.byte_alphabet import contrasted, to_text
from tokcli.execution.task import Task
from tokcli.rows.parts import DecodedPart, DecodedRow
from tokcli.rows.stages import Holdout
from tokcli.rows.tasks import encode_block

Numbers = NDArray[np.int64]

_LEAST_WAITING = 1 << 22
# These stand in for the discounts of counts 1, 2 and more where the text is too small to estimate them, as in KenLM.
_FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)

_HELD_OUT_SHARE = 0.1  # of the documents, for the bigram model
_CONTEXT = 16  # characters that are shown before a change, and twice as many after


class PairCounts:
    """How often each pair of ids occurs. A pair is one number, with the first id in its upper half."""

    def __init__(self) -> None:
        self._pairs, self._counts = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self._waiting: list[Numbers] = []
        self._waiting_size = 0

    def add(self, pairs: Numbers) -> None:
        self._waiting.append(pairs)
        self._waiting_size += len(pairs)
        if self._waiting_size > max(_LEAST_WAITING, len(self._pairs)):
            self.totals()

    def totals(self) -> tuple[Numbers, Numbers]:
        """Return the distinct pairs in order, and their counts."""
        if self._waiting:
            new, counts = np.unique(np.concatenate(self._waiting), return_counts=True)
            self._pairs, places = np.unique(np.concatenate([self._pairs, new]), return_inverse=True)
            self._counts = np.bincount(places, np.concatenate([self._counts, counts])).astype(np.int64)
            self._waiting, self._waiting_size = [], 0
        return self._pairs, self._counts


class BigramCounts:
    """The pairs of one corpus under one tokenizer. The id `vocab_size` stands before each document."""

    def __init__(self, vocab_size: int) -> None:
        self._size = self._latest = vocab_size
        self._training, self._held_out = PairCounts(), PairCounts()

    def add(self, packed_ids: bytes, packed_ends: bytes, is_held_out: NDArray[np.bool_], *, resumes: bool) -> None:
        ids, ends = np.frombuffer(packed_ids, np.uint32).astype(np.int64), np.frombuffer(packed_ends, np.uint32)
        before = np.concatenate([[self._latest if resumes else self._size], ids])
        self._latest = int(before[-1])
        before[ends] = self._size
        pairs, held = before[:-1] << 32 | ids, np.repeat(is_held_out, np.diff(ends, prepend=np.uint32(0)))
        self._training.add(pairs[~held])
        self._held_out.add(pairs[held])

    def held_out_bits(self) -> float | None:
        """Return None if either part of the corpus has no tokens."""
        (pairs, counts), (asked, times) = self._training.totals(), self._held_out.totals()
        if not (len(pairs) and len(asked)):
            return None
        return float(-(times * np.log2(probabilities(pairs, counts, asked, self._size))).sum())


def probabilities(pairs: Numbers, counts: Numbers, asked: Numbers, vocab_size: int) -> NDArray[np.float64]:
    """Return the probability of each asked pair's second id after its first."""
    firsts, seconds = pairs >> 32, pairs & 0xFFFFFFFF
    # A token is likely in a new context if it has followed many different ones.
    ids, contexts = np.unique(seconds, return_counts=True)
    taken = _discounts(contexts)
    lower = (_looked_up(ids, contexts - taken, asked & 0xFFFFFFFF) + taken.sum() / vocab_size) / contexts.sum()
    ids, places = np.unique(firsts, return_inverse=True)
    taken = _discounts(counts)
    totals, spared = (_looked_up(ids, np.bincount(places, weights), asked >> 32) for weights in (counts, taken))
    seen = _looked_up(pairs, counts - taken, asked)
    return np.where(totals > 0, (seen + spared * lower) / np.maximum(totals, 1), lower)


def _looked_up(keys: Numbers, values: NDArray[Any], asked: Numbers) -> NDArray[np.float64]:
    """The keys are in order, and one that is not among them has the value 0."""
    places = keys.searchsorted(asked).clip(max=len(keys) - 1)
    return np.where(keys[places] == asked, values[places], 0.0)


def _discounts(counts: Numbers) -> NDArray[np.float64]:
    """Return what is taken from each count, by Chen and Goodman's estimate from the counts of counts."""
    often = np.bincount(counts.clip(max=5), minlength=6).tolist()
    discounts = _FALLBACK_DISCOUNTS
    if all(often[1:5]):
        share = often[1] / (often[1] + 2 * often[2])
        one, two, more = (count - (count + 1) * share * often[count + 1] / often[count] for count in (1, 2, 3))
        discounts = (one, two, more) if min(one, two, more) > 0 else discounts
    taken: NDArray[np.float64] = np.array([0, *discounts])[counts.clip(max=3)]
    return taken


class Measured(NamedTuple):
    """The figures of one whole corpus."""

    text: TextCounts
    tallies: list[Tally]  # for each tokenizer


class _Change(NamedTuple):
    """A document that decodes to another text: both texts, from a little before where they differ."""

    place: Location
    text: str
    decoded: str

    @classmethod
    def of(cls, place: Location, text: bytes, decoded: bytes) -> "_Change":
        texts = to_text(text), to_text(decoded)
        start = max(len(commonprefix(texts)) - _CONTEXT, 0)
        end = start + 3 * _CONTEXT
        return cls(place, *contrasted(*("…" * (start > 0) + one[start:end] + "…" * (len(one) > end) for one in texts)))

    def to_json(self) -> Json:
        return {"place": str(self.place), "text": self.text, "decoded": self.decoded}


class _Figures(NamedTuple):
    """One tokenizer's figures for one block."""

    uses: NDArray[np.int64]
    lengths: dict[int, int]
    dropped: int
    changed: int = 0
    first_change: _Change | None = None
    part: tuple[int, DecodedPart] | None = None  # the tokens and the text of a long document's part
    rows: Rows | None = None


class _Part(NamedTuple):
    """A part of a long document, which is kept until the document is complete."""

    text: bytes
    place: Location
    resumes: bool
    continues: bool


class MeasuredBlock(NamedTuple):
    """The figures of one block under each tokenizer."""

    corpus: int
    totals: Totals
    text: TextCounts
    figures: list[_Figures]
    part: _Part | None
    sizes: bytes  # of the documents, if the task keeps the ids


class MeasureTask(Task[MeasuredBlock]):
    """A block's input number is that of its corpus."""

    def __init__(self, plans: Sequence[EncoderPlan], pipelines: Sequence[Pipeline], keeps_ids: bool = False) -> None:
        self.keeps_ids = keeps_ids
        self.plans = list(plans) or list(map(EncoderPlan, pipelines))
        self._arguments = ((), pipelines, keeps_ids), {}  # the plans are not pickled, but made again
        self.decoders = list(map(RowDecoder, pipelines))
        self.vocab_sizes = [pipeline.vocab_size for pipeline in pipelines]
        self.holds_gil = not all(plan.is_compiled for plan in self.plans)

    def new_worker(self) -> Callable[[Block], MeasuredBlock]:
        encoders = [plan.new_encoder() for plan in self.plans]

        def work(block: Block) -> MeasuredBlock:
            parsed = block.parse()
            documents, totals, part = parsed.documents, Totals.of(parsed), None
            if documents.resumes or documents.continues:
                part = _Part(b"".join(documents.texts()), parsed.locate(0), documents.resumes, documents.continues)
            text = TextCounts(totals.documents, totals.text_bytes, *count_text(documents))
            figures = [_measure(parsed, *pair) for pair in zip(encoders, self.decoders, strict=True)]
            if self.keeps_ids:
                return MeasuredBlock(parsed.origins[0].input, totals, text, figures, part, documents.sizes())
            return MeasuredBlock(
                parsed.origins[0].input, totals, text, [one._replace(rows=None) for one in figures], part, b""
            )

        return work


def _measure(block: ParsedBlock, encoder: Encoder, decoder: RowDecoder) -> _Figures:
    documents, encoded = block.documents, encode_block(encoder.encode, block)
    rows, uses = encoded.rows, np.bincount(np.frombuffer(encoded.rows.ids, np.uint32)).astype(np.int64, copy=False)
    if documents.resumes or documents.continues:
        return _Figures(uses, {}, encoded.dropped, part=(rows.total, DecodedPart.of(rows.ids, decoder)), rows=rows)
    lengths, counts = np.unique(np.diff(unpack(rows.ends), prepend=0), return_counts=True)
    changed, first = _changes(documents, rows, decoder)
    example = None
    if changed:
        ends = [0, *unpack(documents.ends)[: first + 1]]
        text = documents.data[ends[-2] : ends[-1] - documents.terminator_size]
        example = _Change.of(block.locate(first), text, decoder.decode(Rows.of([rows.lists()[first]]), b""))
    return _Figures(
        uses, dict(zip(lengths.tolist(), counts.tolist(), strict=True)), encoded.dropped, changed, example, rows=rows
    )


def _changes(documents: Documents, rows: Rows, decoder: RowDecoder) -> tuple[int, int]:
    if SEPARATOR not in documents.data:
        return count_changed(documents, decoder.decode(rows, SEPARATOR))
    pairs = enumerate(zip(documents.texts(), rows.lists(), strict=True))
    changed = [index for index, (text, row) in pairs if decoder.decode(Rows.of([row]), b"") != text]
    return len(changed), changed[0] if changed else 0


class _RoundTrip:
    """Compares a document that comes in parts with one tokenizer's decoding of it."""

    def __init__(self, decoder: RowDecoder, place: Location) -> None:
        self._row, self._place = DecodedRow(decoder, place.name), place
        self._text = self._decoded = b""
        self.tokens = 0
        self.change: _Change | None = None

    def add(self, part: _Part, tokens: int, decoded: DecodedPart) -> None:
        self.tokens += tokens
        if self.change:
            return
        self._text += part.text
        self._decoded = b"".join((self._decoded, *self._row.add(decoded, is_last=not part.continues)))
        size = (min if part.continues else max)(len(self._text), len(self._decoded))
        if self._text[:size] != self._decoded[:size]:
            self.change = _Change.of(self._place, self._text, self._decoded)
        self._text, self._decoded = self._text[size:], self._decoded[size:]


class CorpusSum:
    """Adds up one corpus's blocks, as they come in order."""

    def __init__(self, task: MeasureTask) -> None:
        self._task = task
        self._measured = Measured(TextCounts(), [Tally() for _ in task.plans])
        self._uses: list[NDArray[np.int64]] = []
        self._round_trips: list[_RoundTrip] = []
        self._ends_in_word = False
        self._bigrams = [BigramCounts(size) for size in task.vocab_sizes if task.keeps_ids]
        self._held_out_bytes = self._documents = 0

    def add(self, block: MeasuredBlock) -> None:
        if self._bigrams and block.sizes:
            self._add_bigrams(block)
        self._uses = self._uses or [np.zeros(size, np.int64) for size in self._task.vocab_sizes]
        self._measured.text.add(block.text)
        for tally, uses, figures in zip(self._measured.tallies, self._uses, block.figures, strict=True):
            uses[: len(figures.uses)] += figures.uses
            tally.lengths.update(figures.lengths)
            tally.dropped += figures.dropped
            _note_changes(tally, figures.changed, figures.first_change)
        if block.part:
            self._add_part(block.part, block.figures)

    def close(self) -> Measured:
        for tally, uses in zip(self._measured.tallies, self._uses, strict=False):
            tally.set_uses(uses)
        for tally, bigrams in zip(self._measured.tallies, self._bigrams, strict=False):
            bits = bigrams.held_out_bits()
            # The last digits may differ between machines.
            tally.bigram_bits_per_byte = None if bits is None else round(bits / self._held_out_bytes, 9)
        self._uses, self._bigrams = [], []
        return self._measured

    def _add_bigrams(self, block: MeasuredBlock) -> None:
        sizes = np.frombuffer(block.sizes, np.uint32)
        is_held_out = np.zeros(len(sizes), np.bool_)
        is_held_out[Holdout(_HELD_OUT_SHARE, 0).among(self._documents, len(sizes))] = True
        self._documents += len(sizes) - bool(block.part and block.part.continues)
        self._held_out_bytes += int(sizes[is_held_out].sum())
        for bigrams, figures in zip(self._bigrams, block.figures, strict=True):
            assert figures.rows
            bigrams.add(
                figures.rows.ids, figures.rows.ends, is_held_out, resumes=bool(block.part and block.part.resumes)
            )

    def _add_part(self, part: _Part, all_figures: list[_Figures]) -> None:
        if not part.resumes:
            self._round_trips = [_RoundTrip(decoder, part.place) for decoder in self._task.decoders]
            self._ends_in_word = False
        if part.text:  # a word that runs on from the part before has been counted twice
            self._measured.text.words -= self._ends_in_word and to_text(part.text[:4])[0] not in white_space()
            self._ends_in_word = to_text(part.text[-4:])[-1] not in white_space()
        for tally, round_trip, figures in zip(self._measured.tallies, self._round_trips, all_figures, strict=True):
            assert figures.part
            round_trip.add(part, *figures.part)
            if not part.continues:
                tally.lengths[round_trip.tokens] += 1
                _note_changes(tally, bool(round_trip.change), round_trip.change)


def _note_changes(tally: Tally, count: int, first: _Change | None) -> None:
    tally.changed += count
    tally.first_change = tally.first_change or (first and first.to_json())
