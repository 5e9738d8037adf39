"""One shard while it is being written: its header, its other files and its checksums."""

from collections.abc import Callable
from functools import partial

from tokcli.dataset.formats.base import in_order
from tokcli.dataset.manifest import Shard, StoredFile
from tokcli.dataset.target import Target
from tokcli.rows.table import Table
from tokcli.storage import files
from tokcli.storage.background import Background, Pending
from tokcli.storage.checksums import Checksum, hash_of_file
from tokcli.storage.compression import compression_of
from tokcli.storage.local import PendingFile, reporting_failure
from tokcli.storage.writers import FileWriter, compressed_by_suffix


class ShardFile:
    """Writes the files of one shard."""

    def __init__(
        self, target: Target, split: str, number: int, new_file: Callable[[str], PendingFile], background: Background
    ) -> None:
        self._target, self._split, self._background = target, split, background
        self.tokens = self._documents = 0
        self._names = (format_ := target.format).file_names(target.shard_name(split, number))
        self._file, *others = self._files = list(map(new_file, self._names))
        # A header is filled in at the end, so such a file can be hashed only then.
        self._header = b"" if compression_of(self._names[0]) else format_.header(0, target.contents.width)
        self._checksum = None if self._header else Checksum(target.checksum, self._file.read)
        self._bytes = FileWriter(self._file, background, self._checksum)
        self._bytes.write(self._header)
        out = compressed_by_suffix(self._names[0], self._bytes, background)
        self._rows = (format_.writer if self._header else partial(in_order, format_))(
            out, target.contents, others, background
        )

    def write(self, table: Table) -> None:
        self.tokens += table.tokens
        self._documents += table.size - table.continues
        self._rows.write(table)

    def finish(self) -> Pending[Shard]:
        """Have the background complete the shard, so that the job can go on with the next meanwhile."""
        self._rows.flush()
        return self._background.submit(self._complete)

    def _complete(self) -> Shard:
        self._bytes.wait()
        if self._header:
            self._file.write_at(0, self._target.format.header(self.tokens, self._target.contents.width))
        self._rows.complete(self.tokens)
        documents = None if self._target.format.is_flat else self._documents
        return Shard(self._split, self.tokens, documents, tuple(map(self._stored, self._names, self._files)))

    def _stored(self, name: str, file: PendingFile) -> StoredFile:
        algorithm, checksum = self._target.checksum, self._checksum if file is self._file else None
        with reporting_failure(file.name):
            size, digest = (
                checksum.so_far() if checksum else (files.size(file.path), hash_of_file(file.path, algorithm))
            )
        file.close()
        return StoredFile(name, size, digest, algorithm)
