"""One shard while it is being written: its header, its index and its checksums."""

from collections.abc import Callable
from typing import Any

from tokcli.dataset.formats import FLAT_FORMATS
from tokcli.dataset.headers import check_capacity, header
from tokcli.dataset.manifest import Shard, StoredFile
from tokcli.dataset.target import Target, file_names
from tokcli.dataset.writing.containers import in_container
from tokcli.storage import files
from tokcli.storage.background import Background, Pending
from tokcli.storage.checksums import Bytes, Checksum, hash_of_file
from tokcli.storage.compression import compression_of
from tokcli.storage.local import PendingFile, reporting_failure
from tokcli.storage.writers import FileWriter, compressed_by_suffix


class ShardFile:
    """Writes the files of one shard, in the target's format."""

    def __init__(
        self, target: Target, split: str, number: int, new_file: Callable[[str], PendingFile], background: Background
    ) -> None:
        self._target, self._split, self._background = target, split, background
        self.tokens = self._documents = 0
        name = target.shard_name(split, number)
        self._file = new_file(name)
        # A header is filled in at the end, so such a file can be hashed only then.
        self._header = b"" if compression_of(name) else header(target.format, 0, target.width)
        self._checksum = None if self._header else Checksum(target.checksum, self._file.read)
        self._bytes = FileWriter(self._file, background, self._checksum)
        self._writer = compressed_by_suffix(name, self._bytes, background)
        if self._header:
            self._writer.write(self._header)
        else:
            self._writer = in_container(self._writer, target.format, target.width, target.columns, background)
        self._names = file_names(name, target.format)
        self._others = list(map(new_file, self._names[1:]))
        self._index: Any = None
        if target.format == "megatron":
            from tokcli.dataset import megatron

            self._index = megatron.IndexWriter(self._others[0].name, target.width)
        elif target.format == "ds":
            from tokcli.dataset import datatrove

            self._index = datatrove.IndexWriter(FileWriter(self._others[0], Background()).write)

    def write(self, data: Bytes, tokens: int) -> None:
        self.tokens += tokens
        check_capacity(self._target.format, self.tokens)
        self._writer.write(data)

    def note_documents(self, ends: "memoryview[int]", start: int, *, closes: bool) -> None:
        self._documents += len(ends) * closes
        if self._index:
            self._index.add(ends, start, closes=closes)

    def finish(self) -> Pending[Shard]:
        """Have the background complete the shard, so that the job can go on with the next meanwhile."""
        self._writer.flush()
        return self._background.submit(self._complete)

    def _complete(self) -> Shard:
        self._bytes.wait()
        if self._header:
            self._file.write_at(0, header(self._target.format, self.tokens, self._target.width))
        if self._target.format == "megatron":
            self._index.write(FileWriter(self._others[0], Background()).write)
            self._index.close()
        elif self._target.format == "ds":
            from tokcli.dataset.datatrove import metadata

            self._others[1].write_at(0, metadata(self._target.tokenizer_name or "", self._target.width, self.tokens))
        stored = map(self._stored, self._names, (self._file, *self._others))
        documents = None if self._target.format in FLAT_FORMATS else self._documents
        return Shard(self._split, self.tokens, documents, tuple(stored))

    def _stored(self, name: str, file: PendingFile) -> StoredFile:
        algorithm, checksum = self._target.checksum, self._checksum if file is self._file else None
        with reporting_failure(file.name):
            size, digest = (
                checksum.so_far() if checksum else (files.size(file.path), hash_of_file(file.path, algorithm))
            )
        file.close()
        return StoredFile(name, size, digest, algorithm)
