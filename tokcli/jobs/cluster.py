"""What counting and encoding on a cluster share: the slices, and the check of each node."""

import os
import socket
from collections.abc import Callable, Sequence

from tokcli.core.errors import InputError, OutputError
from tokcli.corpus.slices import Division, Share, Slice
from tokcli.corpus.sources import Source
from tokcli.execution.meter import warn_if_slow
from tokcli.execution.task import Task
from tokcli.storage import files

# The number of slices follows from the input alone, so the output is the same on any cluster.
_USUAL_SLICES = 64
_LEAST_BYTES, _MOST_BYTES = 1 << 20, 1 << 30
_CHECKED_FILES = 16


def plan_slices(sources: Sequence[Source]) -> list[list[Share]]:
    division, total = Division(sources), sum(source.size or 0 for source in sources)
    count = max(min(total // _LEAST_BYTES, _USUAL_SLICES), -(-total // _MOST_BYTES), 1)
    return [shares for number in range(count) if (shares := division.shares(Slice(number, count)))]


def bytes_of(shares: Sequence[Share]) -> int:
    return sum(share.end - share.start for share in shares)


def sample_of(slices: Sequence[Sequence[Share]]) -> list[Share]:
    return [shares[0] for shares in slices[:: -(-len(slices) // _CHECKED_FILES)]] + [slices[-1][-1]]


class NodeCheck(Task[None]):
    """Sees that a node has a sample of the inputs, the output's directory, and the kernels."""

    def __init__(self, directory: str | None) -> None:
        self._directory = directory

    def new_worker(self) -> Callable[[Sequence[Share]], None]:
        return self._check

    def _check(self, shares: Sequence[Share]) -> None:
        require_visible(shares, self._directory)
        warn_if_slow(sum(share.size for share in shares), f"on the node {socket.gethostname()}")


def require_visible(shares: Sequence[Share], directory: str | None = None) -> None:
    """`directory` has been made by the driver."""
    remedy = "put it on a file system that every node has at the same path"
    for share in shares:
        if not (share.remote or files.exists(share.path)):
            raise InputError(f"{share.path} is not there; {remedy}")
    if directory and not (files.store_of(directory).is_remote or files.is_directory(directory)):
        raise OutputError(f"the output's directory {os.path.dirname(directory) or '.'} is not there; {remedy}")
