"""The task that measures several tokenizers on a block, and the sums of its results over a corpus."""

from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.analysis.bigram import BigramCounts
from tokcli.analysis.tally import Tally, TextCounts
from tokcli.corpus.blocks import Block, ParsedBlock
from tokcli.corpus.losses import Location
from tokcli.corpus.totals import Totals
from tokcli.execution.task import Task
from tokcli.kernels.blocks import Documents, unpack
from tokcli.kernels.rows import Rows
from tokcli.kernels.text_counts import SEPARATOR, count_changed, count_text
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.spec import Json
from tokcli.pipeline.steps import white_space
from tokcli.rows.stages import Holdout
from tokcli.runtime.decoder import RowDecoder
from tokcli.runtime.encoder import Encoder, EncoderPlan
from tokcli.tasks.parts import DecodedPart, DecodedRow
from tokcli.tasks.text import encode_block
from tokcli.text.byte_alphabet import to_text
from tokcli.text.readable import contrasted

_HELD_OUT_SHARE = 0.1  # of the documents, for the bigram model
_CONTEXT = 16  # characters that are shown before a change, and twice as many after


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
