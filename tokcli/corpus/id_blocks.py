"""Files of ids, in blocks. A row too long for one block comes in parts, each alone in its block."""

from collections.abc import Iterator

from tokcli.corpus.charsets import as_utf8
from tokcli.corpus.framing import Block, Held, drop_bom, with_line_feeds
from tokcli.corpus.sources import Source
from tokcli.errors import InputError


def binary_blocks(source: Source, width: int, size: int) -> Iterator[Block]:
    """The whole file is one row."""
    if source.size is not None and source.size % width:
        raise _ragged(source, source.size, width)
    offset, rest = 0, b""
    for chunk in source.chunks(size):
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
    offset, chunks = drop_bom(as_utf8(source.chunks(size), source.name, None, strict=True))
    held = Held(source.name, offset)
    resumes = False
    for chunk in with_line_feeds(chunks):
        if resumes and (end := chunk.find(b"\n") + 1):
            yield held.release(chunk[:end], end)._replace(resumes=True)
            chunk, resumes = chunk[end:], False
        if end := chunk.rfind(b"\n") + 1:
            yield held.release(chunk, end)
        elif may_part and held.size + len(chunk) >= size and (end := max(map(chunk.rfind, b" ,")) + 1):
            yield held.release(chunk, end)._replace(resumes=resumes, continues=True)
            resumes = True
        else:
            held.add(chunk, "a line")
    if held.size or resumes:
        yield held.release(b"", 0)._replace(resumes=resumes)
