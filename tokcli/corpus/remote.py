"""The places of sources that URLs name. Their downloads begin before a worker takes them."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from tokcli.corpus.blocks import Block, Stream
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source
from tokcli.storage.background import in_advance
from tokcli.storage.remote.input import RemoteFile
from tokcli.storage.remote.read_ahead import begun_early

_FOOTERS_AHEAD = 8


def remote_places(
    sources: Iterable[Source], options: ReadOptions, read: Callable[[Source], Iterator[Block]]
) -> Iterator[Stream]:
    """A Parquet file has a place for each row group. Any other is one stream, which `read` divides into blocks."""

    def places_of(source: Source) -> list[Stream]:
        file = source.file
        assert isinstance(file, RemoteFile)
        if file.size is None:
            return [Stream(read(source), is_live=True)]
        if options.format_of(source.suffix) == "parquet" and file.fetch(0, 4) == b"PAR1":
            from tokcli.corpus.readers.arrow import parquet_places

            return list(parquet_places(source, options))
        (download,) = file.downloads([source.span[:2] if source.span else (0, file.size)])
        return [Stream(read(source._replace(read=download.chunks)), downloads=[download])]

    def places() -> Iterator[Stream]:
        for planned in in_advance(places_of, sources, _FOOTERS_AHEAD):
            planned.reverse()
            while planned:  # A place that has been read must not be kept, since it holds its last bytes.
                yield planned.pop()

    return begun_early(places(), attrgetter("downloads"))
