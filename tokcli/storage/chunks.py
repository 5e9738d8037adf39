"""Looking at the start of a stream of chunks without using it up."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain


def peek(chunks: Iterator[bytes], is_enough: Callable[[bytes], bool]) -> tuple[bytes, Iterator[bytes]]:
    """No more is read than is needed, since a pipe may have no more yet. The head is the first chunk again."""
    head = b""
    for chunk in chunks:
        head += chunk
        if head and is_enough(head):
            break
    return head, chain([head], chunks)


def tells_apart(starts: Iterable[bytes]) -> Callable[[bytes], bool]:
    return lambda head: not any(len(head) < len(start) and start.startswith(head) for start in starts)
