"""One shard while it is being written: its header, its index and its checksums."""

import hashlib
import os
import threading

from tokcli.dataset.formats import FLAT_FORMATS
from tokcli.dataset.headers import check_capacity, header
from tokcli.dataset.manifest import Shard, StoredFile
from tokcli.dataset.target import Target, index_name
from tokcli.storage.output import PendingFile, reporting_failure

_WORTH_A_THREAD = 1 << 18  # bytes


class ShardFile:
    def __init__(self, target: Target, split: str, number: int, tag: str) -> None:
        self._target, self._split = target, split
        self.tokens = self._documents = 0
        name = target.beside(target.shard_name(split, number))
        self._files = [PendingFile(name, tag)]
        self._index = None
        self._digest = hashlib.sha256()
        try:
            self._header = header(target.format, 0, target.width)
            self._files[0].write(self._header)
            if target.format == "megatron":
                from tokcli.dataset.megatron import IndexWriter

                self._files.append(PendingFile(index_name(name), tag))
                self._index = IndexWriter(index_name(name), target.width)
        except BaseException:
            self.discard()
            raise

    def write(self, data: bytes, tokens: int) -> None:
        self.tokens += tokens
        check_capacity(self._target.format, self.tokens)
        # On many cores, writing is what the rest wait for; the checksum would make it twice as slow.
        is_beside = not self._header and self._target.threads > 2 and len(data) >= _WORTH_A_THREAD
        if is_beside:
            (hashing := threading.Thread(target=self._digest.update, args=(data,))).start()
        self._files[0].write(data)
        if is_beside:
            hashing.join()
        elif not self._header:
            self._digest.update(data)

    def note_documents(self, ends: "memoryview[int]", start: int, *, closes: bool) -> None:
        self._documents += len(ends) * closes
        if self._index:
            self._index.add(ends, start, closes=closes)

    def finish(self) -> Shard:
        ids = self._files[0]
        if self._header:
            ids.stream.seek(0)
            ids.write(header(self._target.format, self.tokens, self._target.width))
        if self._index:
            self._index.write(self._files[1].write)
        files = tuple(self._stored(file, is_hashed=file is ids and not self._header) for file in self._files)
        return Shard(self._split, self.tokens, None if self._target.format in FLAT_FORMATS else self._documents, files)

    def publish(self) -> None:
        for file in self._files:
            file.publish()

    def discard(self) -> None:
        for file in self._files:
            file.discard()
        if self._index:
            self._index.close()

    def _stored(self, file: PendingFile, *, is_hashed: bool) -> StoredFile:
        with reporting_failure(file.name):
            size = file.stream.seek(0, os.SEEK_END)
            file.stream.seek(0)
            digest = self._digest if is_hashed else hashlib.file_digest(file.stream, "sha256")
        file.close()
        return StoredFile(os.path.basename(file.name), size, digest.hexdigest())
