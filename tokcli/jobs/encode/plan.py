"""The plan of an encode job: the road from sources through its stages to a sink. Ray takes it once for each slice."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import groupby, takewhile
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from tokcli.core.background import Background, in_advance
from tokcli.core.errors import UsageError, flag
from tokcli.core.progress import Progress, no_progress
from tokcli.corpus.blocks import Block, ParsedBlock, Place, Stream, Totals, blocks_in, numbered
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.options import BLOCK_SIZE, ReadOptions
from tokcli.corpus.reader import Reader, given_texts
from tokcli.corpus.sources import Source, total_size
from tokcli.dataset.formats.base import Contents, Format, Speller
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.kernels.rows import Kind
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor, Task
from tokcli.rows.mixing.mixture import Mixture
from tokcli.rows.parts import join_encoded
from tokcli.rows.special_text import MARK, checked_stream
from tokcli.rows.stages import Deferred, HoldOut, Shape, Stage
from tokcli.rows.table import PREFERENCE, SPELLED_ROWS, Schema, Table
from tokcli.rows.tasks import REVISION, ColumnTask, mixed_layouts
from tokcli.storage.checksums import sha256_of

if TYPE_CHECKING:
    from tokcli.dataset.manifest import Manifest
    from tokcli.dataset.writer import DatasetWriter

Tables = Generator[Table, None, None]

_PADDED_IDS = 1 << 24
_MOST_FOR_ALL_WORKERS = 4 << 20
_FEWEST_BLOCKS_EACH = 16
_USUAL_COMPRESSION = 3


class Reading(NamedTuple):
    """How a job's input is read."""

    options: ReadOptions
    texts: Sequence[bytes] = ()  # in place of files
    has_two_files: bool = False  # for each pair; the targets are then the second half of the sources
    own_options: Sequence[dict[str, Any]] = ()  # of the sources that have any, as the manifest describes them
    doubtful: frozenset[str] = frozenset()  # These special tokens stay text, though the user has not said so.
    is_live: bool = False  # Each line of a pipe is answered at once.
    stored: Callable[[], Iterable[Place]] | None = None  # It gives a dataset's documents, in place of the files'.

    def described(self) -> dict[str, Any]:
        reading = {name: value for name, value in self.options.described().items() if name != "block_size"}
        if "template" in reading:
            reading["template"] = reading["template"].replace(MARK, "")
        texts = sha256_of(orjson.dumps(list(map(bytes.hex, self.texts)))) if self.texts else None
        return {"reading": reading, "text": texts}


@dataclass
class Spell(Stage):
    """The sink's own work on the workers. With no format, the tokens are only counted."""

    format: Format | None
    pipeline: Pipeline
    width: int

    def shape(self, before: Shape) -> Shape:
        if not self.format:
            return before._replace(columns={})
        if before.asked_by and not self.format.holds_columns:
            raise UsageError(f"{before.asked_by[0]} needs jsonl or parquet; add {flag('--format', 'jsonl')}")
        kind = Kind.UINT16 if self.width == 2 else Kind.UINT32
        return before._replace(columns={SPELLED_ROWS: kind}) if self.width else before

    def apply(self, table: Table) -> Table:
        return self._speller(table) if self.format and table.size else table._replace(columns={})

    @cached_property
    def _speller(self) -> Speller:
        assert self.format
        return self.format.speller(self.pipeline, self.width)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spell, (self.format, self.pipeline, self.width)


@dataclass
class Mix(Stage):
    """Samples, repeats and shuffles. It reads all of its input first, which `jobs.encode.mixing` sees to."""

    mixture: Mixture
    documents_each: int
    is_ordered = True

    def described(self) -> dict[str, Any]:
        return self.mixture.described()

    def with_block(self, table: Table, block: ParsedBlock) -> Table:
        return (
            table._replace(text_sizes=block.documents.sizes(self.documents_each)) if self.mixture.has_quotas else table
        )


class _EncodeTask(Task[Table]):
    """Encodes a block, and takes its table through the stages up to the first that works in order."""

    def __init__(self, encoder: ColumnTask, stages: Sequence[Stage], trace: Callable[..., Any] | None) -> None:
        self._encoder, self._stages, self._early, self._trace = encoder, stages, _unordered(stages), trace
        self.holds_gil, self.threads_that_gain = encoder.holds_gil, encoder.threads_that_gain

    def new_worker(self) -> Callable[[Block], Table]:
        encode = self._encoder.new_encoder()

        def work(block: Block) -> Table:
            table = encode(parsed := block.parse())
            if self._trace:
                table = table._replace(trace=self._trace(parsed, self._encoder.documents_each))
            for stage in self._stages:
                table = stage.with_block(table, parsed)
            return table if table.is_uncut else _through(self._early, table)

        return work


@dataclass(frozen=True)
class Plan:
    """What an encode job does. Making one finds out whether its stages fit together."""

    reading: Reading
    encoder: ColumnTask
    stages: Sequence[Stage]
    workers: int
    first_input: int | None = None  # Rows get origins only for a dataset, whose inputs are numbered from here.

    def __post_init__(self) -> None:
        if self.shape.has_text and self.reading.options.errors == "bytes":
            raise UsageError(f"JSON cannot hold raw bytes; use {flag('--errors', 'replace')}")

    @cached_property
    def shape(self) -> Shape:
        return self._shape_after(self.stages)

    @property
    def sink(self) -> Spell:
        return next(stage for stage in self.stages if isinstance(stage, Spell))

    @property
    def mixture(self) -> Mixture | None:
        return next((stage.mixture for stage in self.stages if isinstance(stage, Mix)), None)

    @property
    def hold_out(self) -> HoldOut | None:
        return next((stage for stage in self.stages if isinstance(stage, HoldOut)), None)

    @property
    def contents(self) -> Contents:
        encoder, template = self.encoder, self.encoder.template
        mark = (template.tail[-1:] or template.head[:1] or [-1])[0]
        token = encoder.pipeline.added.get(mark)
        is_told = token and token.content in encoder.text_only_tokens - encoder.marked and template.pad is None
        is_once = [*template.head, *template.tail, encoder.pipeline.model.unk_id].count(mark) == 1
        is_text = not self.described().keys() & {"chat", "pack_padding"}
        return Contents(self.sink.width, self.shape.columns, is_told=bool(is_told and is_once and is_text))

    @cached_property
    def tokenizer(self) -> dict[str, Any]:
        """This is the tokenizer as a manifest describes it."""
        from tokcli.dataset.manifest import maker
        from tokcli.training.edits import is_placeholder

        return maker(self.encoder.pipeline, self.encoder.template.head + self.encoder.template.tail, is_placeholder)

    @property
    def mixed_schemas(self) -> list[Schema]:
        """A mixture's rows have one of these. Conversations may turn out to be preference pairs."""
        columns = self._shape_after(_unordered(self.stages)).columns
        return [columns, {**PREFERENCE, **{name: kind for name, kind in columns.items() if kind is Kind.JSON}}]

    def described(self) -> dict[str, Any]:
        """Return all that the output depends on, besides the tokenizer, the files and their layout."""
        encoder, reading = self.encoder, self.reading
        described = {
            "revision": REVISION,
            **encoder.described(),
            "literal_special": bool(encoder.pipeline.literal_special),
            "dropout": encoder.dropout and encoder.dropout.threshold / (1 << 32),
            **reading.described(),
            **encoder.described_kind(),
            **({"two_files": reading.has_two_files} if encoder.documents_each == 2 else {}),
            **({"reading_by_source": reading.own_options} if reading.own_options else {}),
        }
        return reduce(dict.__or__, (stage.described() for stage in self.stages), described)

    def block_sizes(self, *, may_grow: bool) -> list[int]:
        """Return the block sizes that suit this plan, from the smallest up. No output depends on them.

        Each block costs some Python, and pushes the common words out of the processor's cache, so larger blocks are
        faster, by up to a tenth. But each worker holds several, and a mixture needs its memory for sorting.
        """
        size, template = self.encoder.block_size, self.encoder.template
        if template.pad is not None:  # A block of blank lines must not pad to more ids than memory holds.
            return [min(size, max(_PADDED_IDS // (template.max_length or 1), 1))]
        is_plain = self.encoder.shape.takes_parts and size == BLOCK_SIZE and not self.mixture
        return [size, 2 * size, 4 * size] if may_grow and is_plain else [size]

    def best_block_size(self, sizes: Sequence[int], sources: Sequence[Source]) -> int:
        """A small input has too few large blocks to share them evenly."""
        expected = total_size(sources) or _USUAL_COMPRESSION * sum(source.size or 0 for source in sources)
        most = min(_MOST_FOR_ALL_WORKERS, expected // _FEWEST_BLOCKS_EACH) // self.workers
        return max((size for size in sizes if size <= most), default=sizes[0])

    def in_blocks_of(self, size: int) -> "Plan":
        return replace(self, reading=self.reading._replace(options=self.reading.options.in_blocks_of(size)))

    def from_row(self, number: int) -> "Plan":
        """Return the plan for a slice before which so many documents have given rows."""
        stages = [replace(stage, first=number) if isinstance(stage, HoldOut) else stage for stage in self.stages]
        return replace(self, stages=stages)

    def boundary_finder(self) -> FindBoundary:
        """Dropout's random numbers run on from one part of a document to the next, so that parts need one worker."""
        options = self.reading.options
        is_whole = not self.shape.takes_parts or (self.encoder.dropout and not options.reads_whole_files)
        return no_boundary if is_whole else self.encoder.boundary_finder(options.errors)

    @property
    def has_linked_parts(self) -> bool:
        """This says whether a part of a document cannot be encoded without those before it."""
        is_cut = self.encoder.template.max_length is not None
        return is_cut or bool(self.encoder.dropout and self.reading.options.reads_whole_files)

    def places(self, sources: Sequence[Source]) -> Iterable[Place]:
        options = self.reading.options
        if self.reading.stored:
            return self.reading.stored()
        if self.reading.has_two_files:
            from tokcli.corpus.pairs import pair_places

            return pair_places(sources, options)
        if self.reading.texts:
            return given_texts(self.reading.texts, options.errors)
        reader = Reader(options, self.boundary_finder())
        if self.mixture:  # Small files share a block only if they are of one source.
            return (place for _, run in groupby(sources, attrgetter("input")) for place in reader.places(list(run)))
        return reader.places(sources)

    def encoded(
        self,
        sources: Sequence[Source],
        progress: Progress = no_progress,
        first_number: int = 0,
        written: dict[str, int] | None = None,
        skipped: int = 0,
    ) -> Tables:
        """Yield each block's table in input order, but for the first `skipped`, before any stage that works in order.

        `first_number` is that of the first document, which seeds dropout. Finished shards hold so many tables of each
        split as `written` says.
        """
        encoder, places, total = self.encoder, self.places(sources), total_size(sources)
        is_pipe, trace, tracer = not all(source.is_repeatable for source in sources), None, None
        if self.first_input is not None and not self.reading.stored:
            from tokcli.rows.origins import Trace, Tracer

            trace, tracer = Trace.of, Tracer(sources, self.first_input)

        def skip(number: int, block: Block) -> None:
            if tracer and trace:
                tracer.origins(trace(block.parse(), encoder.documents_each))

        if self.reading.doubtful and (is_pipe or self.reading.stored):
            checked = checked_stream(blocks_in(places), self.reading.doubtful, is_live=self.reading.is_live)
            places = [Stream(checked, is_live=True)]
        if written and any(written.values()) and self.shape.keeps_documents and not self.has_linked_parts:
            places = _skimmed(iter(places), written, self.hold_out)
        if encoder.dropout:
            places = [Stream(numbered(blocks_in(places), first_number), is_live=is_pipe)]
        if skipped:
            places = _changed_start(iter(places), skipped, skip)
        is_serial = encoder.dropout and self.boundary_finder() is not no_boundary
        executor, meter = LocalExecutor(1 if is_serial else self.workers, total), Meter(progress, "encoding", total)
        with closing(executor.map(_EncodeTask(encoder, self.stages, trace), places)) as results:
            traced = map(tracer.traced, results) if tracer else results
            for table in _of_one_layout(join_encoded(traced, encoder.rule, partial(_through, _unordered(self.stages)))):
                yield table
                encoder.located.update(table.totals.losses.first)
                meter.advance(table.totals.bytes_read)
        encoder.located.clear()

    def deliver(self, source: Tables, put: Callable[[Table], object]) -> None:
        """Take the tables through the rest of the stages, and give each to `put`."""
        with closing(source):
            tables: Iterable[Table] = source
            for at, stage in enumerate(self.stages, 1):
                later = _unordered(self.stages[at:])
                if stage.is_ordered and (later or not isinstance(stage, Mix)):
                    tables = in_advance(partial(_through, later), stage.in_order(tables), self.workers + 1)
            for table in tables:
                table.totals.rows = table.size - table.continues
                put(table)

    def stream(
        self,
        sources: Sequence[Source],
        write: Callable[[Table], object] = id,
        progress: Progress = no_progress,
        first_number: int = 0,
        directory: str | None = None,
    ) -> Totals:
        """`write` gets each table that has rows. A mixture's temporary files go to the `directory`."""
        totals = Totals()

        def put(table: Table) -> None:
            if table.size:
                write(table)
            totals.add(table.totals)

        if self.mixture:
            self.deliver(self._mixed(sources, progress, directory), put)
        else:
            self.deliver(self.encoded(sources, progress, first_number), put)
        return totals

    def write_shards(
        self, writer: "DatasetWriter", *, resumes: bool, progress: Progress = no_progress, first_number: int = 0
    ) -> "Manifest":
        with Background(self.workers) as background:
            written = writer.begin(background, self.reading.options.block_size, resumes=resumes)
            self.deliver(self.tables(writer, progress, first_number, written if resumes else None), writer.put)
            return writer.finish()

    def tables(
        self, writer: "DatasetWriter", progress: Progress, first_number: int, written: dict[str, int] | None = None
    ) -> Tables:
        """Yield the tables of a dataset. Only a run that resumes has any `written`."""
        if self.mixture:
            return self._mixed(writer.inputs.sources, progress, writer.target.directory, writer if written else None)
        return self.encoded(writer.inputs.sources, progress, first_number, written)

    def _mixed(
        self,
        sources: Sequence[Source],
        progress: Progress,
        directory: str | None,
        resumed: "DatasetWriter | None" = None,
    ) -> Tables:
        from tokcli.jobs.encode.mixing import Mixer

        assert self.mixture
        mixer = Mixer(self.mixture, self.mixed_schemas, self.shape.may_cut, self.workers, progress)
        job = resumed and resumed.job(self.reading.options.block_size)

        def encoded(skipped: int) -> Tables:
            yield from self.encoded(sources, progress, skipped=skipped)
            self.encoder.forget_words()  # Sorting needs the memory.

        return mixer.tables(encoded, directory, resumed, job)

    def _shape_after(self, stages: Sequence[Stage]) -> Shape:
        return reduce(lambda shape, stage: stage.shape(shape), stages, self.encoder.shape)


def _unordered(stages: Sequence[Stage]) -> list[Stage]:
    return list(takewhile(lambda stage: not stage.is_ordered, stages))


def _through(stages: Sequence[Stage], deferred: Deferred) -> Table:
    table = deferred if isinstance(deferred, Table) else deferred()
    for stage in stages:
        table = stage.apply(table)
    return table


def _of_one_layout(tables: Iterable[Table]) -> Iterator[Table]:
    layouts = set()
    for table in tables:
        if table.start:
            layouts.add(table.is_preference)
            if len(layouts) > 1:
                raise mixed_layouts(table.start)
        yield table


def _changed_start(
    places: Iterator[Place], count: int, change: Callable[[int, Block], Block | None]
) -> Iterator[Place]:
    """Change or leave out the first so many blocks. They are still read, for the inputs' checksums."""

    def blocks() -> Iterator[Block]:
        number = 0
        for place in places:
            for block in place:
                if changed := change(number, block) if number < count else block:
                    yield changed
                number += 1
            if number >= count:
                return

    yield Stream(blocks(), is_live=True)  # The places after it are not opened until it has ended.
    yield from places


def _skimmed(places: Iterator[Place], written: dict[str, int], hold_out: HoldOut | None) -> Iterator[Place]:
    """Documents that finished shards hold become empty: they cost nothing to encode, and keep their numbers."""
    starts, first = {split: tables // len(written) for split, tables in written.items()}, 0

    def skimmed(number: int, block: Block) -> ParsedBlock:
        nonlocal first
        documents, splits = (parsed := block.parse()).documents, [name for name in starts if number >= starts[name]]
        needed = set(hold_out.needed(first, documents.size, splits)) if hold_out and splits else set()
        first += documents.size - documents.continues
        texts = (
            [text * (at in needed) for at, text in enumerate(documents.texts())] if needed else [b""] * documents.size
        )
        kept = Documents.of(texts)._replace(resumes=documents.resumes, continues=documents.continues)
        return parsed._replace(documents=kept)

    return _changed_start(places, max(starts.values()), skimmed)
