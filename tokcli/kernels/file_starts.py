"""Reading the starts of many small files at once.

In Python each system call gives up the GIL, and threads that do little else spend their time on taking it back.
"""

import os
import stat

from tokcli.kernels.backend import is_native, native

# This is a file's size, its device and inode, and the time of its last change.
Version = tuple[int, tuple[int, int], int]


def file_starts(paths: list[str], limit: int) -> list[tuple[Version, bytes] | None]:
    return native.file_starts(paths, limit) if is_native() else [file_start(path, limit) for path in paths]


def file_start(path: str, limit: int) -> tuple[Version, bytes] | None:
    """Return up to `limit` bytes of a regular file, and its version once they were read.

    None leaves an empty, unreadable or otherwise unusual file to the general reader, which words any error.
    """
    try:
        if not os.path.isfile(path):
            return None
        with open(path, "rb", buffering=0) as stream:
            data, status = stream.read(limit), os.fstat(stream.fileno())
    except OSError:
        return None
    if not (stat.S_ISREG(status.st_mode) and data and len(data) == min(status.st_size, limit)):
        return None
    return (status.st_size, (status.st_dev, status.st_ino), status.st_mtime_ns), data
