"""The road from sources to encoded blocks, and on to a sink. A local run takes it once, and Ray once for each slice."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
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
from tokcli.progress import Progress, no_progress
from tokcli.storage.background import Background
from tokcli.tasks.columns import mixed_layouts
from tokcli.tasks.formatting import FormattingTask
from tokcli.tasks.parts import join_encoded

if TYPE_CHECKING:
    from tokcli.dataset.manifest import Manifest
    from tokcli.dataset.writing.splits import SplitRouter
    from tokcli.dataset.writing.writer import DatasetWriter


class CorpusEncoder(NamedTuple):
    task: FormattingTask
    options: ReadOptions
    texts: list[bytes]  # in place of files
    has_two_files: bool  # for each pair; the targets are then the second half of the sources
    workers: int

    def described(self) -> dict[str, Any]:
        """Return all that the output depends on, besides the tokenizer, the files and their layout."""
        import hashlib

        import orjson

        columns, reading = self.task.columns, self.options.described()
        del reading["block_size"]
        texts = hashlib.sha256(orjson.dumps(list(map(bytes.hex, self.texts)))).hexdigest() if self.texts else None
        return {
            **columns.described(),
            "literal_special": bool(columns.pipeline.literal_special),
            "dropout": columns.dropout and columns.dropout.threshold / (1 << 32),
            "reading": reading,
            "text": texts,
            **columns.described_kind(),
            **({"two_files": self.has_two_files} if columns.documents_each == 2 else {}),
            **({"pack": self.task.pack} if self.task.pack else {}),
        }

    def boundary_finder(self) -> FindBoundary:
        """Dropout's random numbers run on from one part of a document to the next, so that parts need one worker."""
        columns = self.task.columns
        is_whole = self.task.pack or (columns.dropout and not self.options.reads_whole_files)
        return no_boundary if is_whole else columns.boundary_finder(self.options.errors)

    @property
    def has_linked_parts(self) -> bool:
        """Whether a part of a document cannot be encoded without those before it."""
        columns = self.task.columns
        return columns.template.max_length is not None or bool(columns.dropout and self.options.reads_whole_files)

    def places(self, sources: Sequence[Source]) -> Iterable[Place]:
        if self.has_two_files:
            from tokcli.corpus.pairs import pair_places

            return pair_places(sources, self.options)
        if self.texts:
            return given_texts(self.texts, self.options.errors)
        return Reader(self.options, self.boundary_finder()).places(sources)

    def run(
        self,
        sources: Sequence[Source],
        put: Callable[[EncodedBlock], None],
        progress: Progress = no_progress,
        first_number: int = 0,
        router: "SplitRouter | None" = None,
    ) -> None:
        """Give each block to `put`, in order. `first_number` is that of the first document, which seeds dropout."""
        columns, places, total = self.task.columns, self.places(sources), total_size(sources)
        may_skim = columns.keeps_documents and not (self.has_linked_parts or self.task.pack)
        if router and router.blocks_to_skim and may_skim:
            places = _skimmed(iter(places), router)
        if columns.dropout:
            is_live = not all(source.is_repeatable for source in sources)
            places = [Stream(numbered(blocks_in(places), first_number), is_live=is_live)]
        is_serial = columns.dropout and self.boundary_finder() is not no_boundary
        executor, meter = LocalExecutor(1 if is_serial else self.workers, total), Meter(progress, "encoding", total)
        with closing(executor.map(self.task, places)) as results:
            blocks = _of_one_layout(join_encoded(results, self.task))
            if self.task.pack:
                from tokcli.tasks.packed_rows import packed

                blocks = packed(blocks, self.task.pack, self.options.keep, router.held_out if router else lambda _: [])
            for block in blocks:
                block.totals.rows = block.size - block.continues
                put(block)
                columns.located.update(block.totals.losses.first)
                meter.advance(block.totals.bytes_read)
        columns.located.clear()

    def stream(
        self,
        sources: Sequence[Source],
        write: Callable[[bytes], object],
        progress: Progress = no_progress,
        first_number: int = 0,
    ) -> Totals:
        totals = Totals()

        def put(block: EncodedBlock) -> None:
            write(block.data)
            totals.add(block.totals)

        self.run(sources, put, progress, first_number)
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
            self.run(writer.inputs.sources, writer.put, progress, first[0], router)
            return writer.finish()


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
