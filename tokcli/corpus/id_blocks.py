"""Files of ids, in blocks. A row too long for one block comes in parts, each alone in its block."""

from collections.abc import Iterator

from tokcli.corpus.charsets import as_utf8
from tokcli.corpus.compression import decompressed
from tokcli.corpus.framing import LINE_END, Block, blocks, drop_bom, no_seam, with_line_feeds
from tokcli.corpus.sources import Source
from tokcli.errors import InputError


def binary_blocks(source: Source, width: int, size: int) -> Iterator[Block]:
    """The whole file is one row."""
    chunks = source.chunks(size)
    if source.has_archive_suffix:  # ids can spell any magic number, so here only the name counts
        chunks = decompressed(chunks, source.name, size)
    elif source.size is not None and source.size % width:
        raise _ragged(source, source.size, width)
    offset, rest = 0, b""
    for chunk in chunks:
        data = rest + chunk
        end = len(data) - len(data) % width
        yield Block(source.name, 1, offset, data[:end], resumes=True, continues=True)
        offset, rest = offset + end, data[end:]
    if rest:
        raise _ragged(source, offset + len(rest), width)
    yield Block(source.name, 1, offset, b"", resumes=True)


def _ragged(source: Source, size: int, width: int) -> InputError:
    return InputError(
        f"{source.name}: {size} bytes are not a whole number of {width}-byte ids; "
        "check --dtype, and that the file is complete"
    )


def text_blocks(source: Source, size: int, *, may_part: bool) -> Iterator[Block]:
    chunks = as_utf8(decompressed(source.chunks(size), source.name, size), source.name, None, strict=True)
    offset, chunks = drop_bom(chunks)
    return blocks(with_line_feeds(chunks), source.name, offset, LINE_END, _after_space if may_part else no_seam, size)


def _after_space(data: bytes) -> int:
    # Tokens may hold commas, but never spaces.
    return data.rfind(b" ") + 1
