"""The road from sources to encoded blocks, and on to a sink. A local run takes it once, and Ray once for each slice."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from tokcli.corpus.blocks import Block, ParsedBlock, Place, Stream, blocks_in, numbered
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader, given_texts
from tokcli.corpus.sources import Source, total_size
from tokcli.corpus.totals import Totals
from tokcli.dataset.encoded import EncodedBlock
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor
from tokcli.kernels.blocks import Documents, unpack
from tokcli.mixing.mixture import Mixture
from tokcli.progress import Progress, no_progress
from tokcli.storage.background import Background
from tokcli.tasks.columns import REVISION, mixed_layouts
from tokcli.tasks.formatting import FormattingTask
from tokcli.tasks.long_rows import pieces_of
from tokcli.tasks.parts import join_encoded
from tokcli.tasks.special_text import MARK, checked_stream

if TYPE_CHECKING:
    from tokcli.dataset.manifest import Manifest
    from tokcli.dataset.writing.splits import SplitRouter
    from tokcli.dataset.writing.writer import DatasetWriter


class CorpusEncoder(NamedTuple):
    """Reads sources, runs the encoding task on them, and gives the blocks to a stream or to shards."""

    task: FormattingTask
    options: ReadOptions
    texts: list[bytes]  # in place of files
    has_two_files: bool  # for each pair; the targets are then the second half of the sources
    workers: int
    mixture: Mixture | None = None
    own_options: Sequence[dict[str, Any]] = ()  # of the sources that have any, as the manifest describes them
    doubtful: frozenset[str] = (
        frozenset()
    )  # Special tokens that stay text, though the user has not said that they should.
    is_live: bool = False  # Each line of a pipe is answered at once.

    def described(self) -> dict[str, Any]:
        """Return all that the output depends on, besides the tokenizer, the files and their layout."""
        import hashlib

        import orjson

        columns, reading = self.task.columns, self.options.described()
        del reading["block_size"]
        if "template" in reading:
            reading["template"] = reading["template"].replace(MARK, "")
        texts = hashlib.sha256(orjson.dumps(list(map(bytes.hex, self.texts)))).hexdigest() if self.texts else None
        return {
            "revision": REVISION,
            **columns.described(),
            "literal_special": bool(columns.pipeline.literal_special),
            "dropout": columns.dropout and columns.dropout.threshold / (1 << 32),
            "reading": reading,
            "text": texts,
            **columns.described_kind(),
            **({"two_files": self.has_two_files} if columns.documents_each == 2 else {}),
            **({"pack": self.task.pack} if self.task.pack else {}),
            **({"reading_by_source": self.own_options} if self.own_options else {}),
            **(self.mixture.described() if self.mixture else {}),
        }

    def boundary_finder(self) -> FindBoundary:
        """Dropout's random numbers run on from one part of a document to the next, so that parts need one worker."""
        columns = self.task.columns
        is_whole = self.task.pack or (columns.dropout and not self.options.reads_whole_files)
        return no_boundary if is_whole else columns.boundary_finder(self.options.errors)

    @property
    def has_linked_parts(self) -> bool:
        """This says whether a part of a document cannot be encoded without those before it."""
        columns = self.task.columns
        return columns.template.max_length is not None or bool(columns.dropout and self.options.reads_whole_files)

    def places(self, sources: Sequence[Source]) -> Iterable[Place]:
        if self.has_two_files:
            from tokcli.corpus.pairs import pair_places

            return pair_places(sources, self.options)
        if self.texts:
            return given_texts(self.texts, self.options.errors)
        reader = Reader(self.options, self.boundary_finder())
        if self.mixture:  # Small files share a block only if they are of one source.
            return (place for _, run in groupby(sources, attrgetter("input")) for place in reader.places(list(run)))
        return reader.places(sources)

    def encoded(
        self,
        sources: Sequence[Source],
        progress: Progress = no_progress,
        first_number: int = 0,
        router: "SplitRouter | None" = None,
        skipped: int = 0,
    ) -> Generator[EncodedBlock, None, None]:
        """Yield each block in input order, but for the first `skipped`.

        `first_number` is that of the first document, which seeds dropout. A `router` knows what need not be encoded.
        """
        columns, places, total = self.task.columns, self.places(sources), total_size(sources)
        if self.doubtful and not all(source.is_repeatable for source in sources):
            places = [Stream(checked_stream(blocks_in(places), self.doubtful, is_live=self.is_live), is_live=True)]
        may_skim = columns.keeps_documents and not (self.has_linked_parts or self.task.pack)
        if router and router.blocks_to_skim and may_skim:
            places = _skimmed(iter(places), router)
        if columns.dropout:
            is_live = not all(source.is_repeatable for source in sources)
            places = [Stream(islice(numbered(blocks_in(places), first_number), skipped, None), is_live=is_live)]
        elif skipped:
            places = _after(iter(places), skipped)
        is_serial = columns.dropout and self.boundary_finder() is not no_boundary
        executor, meter = LocalExecutor(1 if is_serial else self.workers, total), Meter(progress, "encoding", total)
        with closing(executor.map(self.task, places)) as results:
            for block in _of_one_layout(join_encoded(results, self.task)):
                yield block
                columns.located.update(block.totals.losses.first)
                meter.advance(block.totals.bytes_read)
        columns.located.clear()

    def deliver(
        self,
        blocks: Generator[EncodedBlock, None, None],
        put: Callable[[EncodedBlock], None],
        router: "SplitRouter | None" = None,
    ) -> None:
        """Pack the rows if that is asked for, and give each block to `put`."""
        with closing(blocks):
            finished: Iterable[EncodedBlock] = blocks
            if self.task.pack:
                from tokcli.tasks.packed_rows import packed

                finished = packed(
                    blocks, self.task.pack, self.options.keep, router.held_out if router else lambda _: []
                )
            for block in finished:
                block.totals.rows = block.size - block.continues
                put(block)

    def stream(
        self,
        sources: Sequence[Source],
        write: Callable[[bytes], object],
        progress: Progress = no_progress,
        first_number: int = 0,
        directory: str | None = None,
    ) -> Totals:
        """A mixture's temporary files go to the `directory`, or else to the system's."""
        totals = Totals()

        def put(block: EncodedBlock) -> None:
            for piece in pieces_of(block):
                write(piece)
            totals.add(block.totals)

        if self.mixture:
            from tokcli.jobs.encode.mixing import mixed_blocks

            self.deliver(mixed_blocks(self, sources, progress, directory), put)
        else:
            self.deliver(self.encoded(sources, progress, first_number), put)
        return totals

    def write_shards(
        self,
        writer: "DatasetWriter",
        *,
        resumes: bool,
        progress: Progress = no_progress,
        first: tuple[int, int] = (0, 0),
    ) -> "Manifest":
        """`first` has the numbers of the first document and of the first row."""
        with Background(self.workers) as background:
            router = writer.begin(background, self.options.block_size, resumes=resumes, first_row=first[1])
            if self.mixture:
                from tokcli.jobs.encode.mixing import mixed_blocks

                directory, resumed = writer.target.directory, writer if resumes else None
                blocks = mixed_blocks(self, writer.inputs.sources, progress, directory, resumed)
            else:
                blocks = self.encoded(writer.inputs.sources, progress, first[0], router)
            self.deliver(blocks, writer.put, router)
            return writer.finish()


def _after(places: Iterator[Place], count: int) -> Iterator[Place]:
    """Leave out so many blocks. They are read, for the inputs' checksums, and not parsed."""

    def rest_of_place() -> Iterator[Block]:
        seen = 0
        for place in places:
            for block in place:
                if (seen := seen + 1) > count:
                    yield block
            if seen >= count:
                return

    yield Stream(rest_of_place(), is_live=True)  # The places after it are not opened until it has ended.
    yield from places


def _of_one_layout(blocks: Iterable[EncodedBlock]) -> Iterator[EncodedBlock]:
    layouts = set()
    for block in blocks:
        if block.start:
            layouts.add(block.is_preference)
            if len(layouts) > 1:
                raise mixed_layouts(block.start)
        yield block


def _skimmed(places: Iterator[Place], router: "SplitRouter") -> Iterator[Place]:
    """Documents that finished shards hold become empty: they cost nothing to encode, and keep their numbers."""

    def blocks() -> Iterator[Block]:
        count = first = 0
        for place in places:
            for block in place:
                if count < router.blocks_to_skim:
                    documents = (parsed := block.parse()).documents
                    block = _with_only(parsed, router.unwritten(count, first, documents.size))
                    first += documents.size - documents.continues
                count += 1
                yield block
            if count >= router.blocks_to_skim:
                return

    yield Stream(blocks(), is_live=True)  # so that the places after it are not opened until it has ended
    yield from places


def _with_only(block: ParsedBlock, runs: list[range]) -> ParsedBlock:
    documents = block.documents
    ends, texts = [0, *unpack(documents.ends)] if runs else [], [b""] * documents.size
    for index in chain.from_iterable(runs):
        texts[index] = documents.data[ends[index] : ends[index + 1] - documents.terminator_size]
    return block._replace(
        documents=Documents.of(texts)._replace(resumes=documents.resumes, continues=documents.continues)
    )
