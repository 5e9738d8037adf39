"""Encoded documents on their way out, and the way to a stream."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tokcli.dataset.headers import header
from tokcli.kernels.blocks import unpack
from tokcli.storage.output import Write, reporting_failure

_COPY_SIZE = 1 << 20


class Chunk(NamedTuple):
    """Whole documents as they are to be written, or one part of a long one."""

    data: bytes
    ends: bytes  # where each document ends, in tokens
    opens: bool = True
    closes: bool = True

    @property
    def size(self) -> int:
        return len(self.ends) // 4

    @property
    def tokens(self) -> int:
        return unpack(self.ends)[-1] if self.ends else 0


Put = Callable[[Chunk], None]


@contextlib.contextmanager
def streaming(write: Write, format_: str, width: int) -> Iterator[Put]:
    """A pipe cannot be rewound, so ids whose header counts them wait in a temporary file."""
    if not header(format_, 0, width):
        yield lambda chunk: write(chunk.data)
        return
    import tempfile

    with reporting_failure(tempfile.gettempdir()), tempfile.TemporaryFile() as held:

        def put(chunk: Chunk) -> None:
            held.write(chunk.data)

        yield put
        write(header(format_, held.tell() // width, width))
        held.seek(0)
        for data in iter(partial(held.read, _COPY_SIZE), b""):
            write(data)
