"""Dividing the rows of one split among its shards."""

import pickle
from bisect import bisect_right
from collections.abc import Callable
from typing import IO

from tokcli.corpus.totals import Totals
from tokcli.dataset.target import Target
from tokcli.dataset.writing.journal import Mark
from tokcli.dataset.writing.shard_file import ShardFile
from tokcli.kernels.blocks import pack, unpack
from tokcli.rows.table import SPELLED_ROWS, Table
from tokcli.storage.files import temporary_file
from tokcli.storage.local import reporting_failure

_NO_LIMIT = 1 << 62


class SplitWriter:
    """Decides which shard each token of one split goes to.

    Flat formats fill each shard to the token. The others keep documents whole, and stay within the limit unless one
    document alone is over it.
    """

    def __init__(
        self,
        target: Target,
        new_shard: Callable[[int], ShardFile],
        on_full: Callable[[ShardFile, Mark], None],
        shards: int,
        start: Mark,
    ) -> None:
        """`shards` are there already, and hold all that comes before `start`."""
        self._target, self._new_shard, self._on_full = target, new_shard, on_full
        self._limit = target.shard_tokens or _NO_LIMIT
        self._shards = shards
        self.start = start
        self.documents = 0
        self._file: ShardFile | None = None
        self._held: IO[bytes] | None = None  # a long document's parts, until its length is known
        self._held_tokens: list[int] = []
        self._held_from = Mark()

    def put(self, number: int, table: Table) -> None:
        self.documents += table.size - table.continues
        if number < self.start.block or not table.size:
            return
        first = self.start.taken if number == self.start.block else 0
        if self._target.format.is_flat:
            self._put_tokens(number, table, first)
        elif not table.is_part:
            self._put_documents(number, table, first)
        elif self._target.shard_tokens:
            self._hold_part(number, table)
        else:
            self._open().write(table)

    def last_shard(self) -> ShardFile | None:
        """A split with nothing in it still gets a file, since loaders look for one."""
        return self._file if self._shards else self._open()

    def _open(self) -> ShardFile:
        if self._file is None:
            self._file = self._new_shard(self._shards)
            self._shards += 1
        return self._file

    def _close(self, end: Mark) -> None:
        self._on_full(self._open(), end)
        self._file = None

    def _put_tokens(self, number: int, table: Table, at: int) -> None:
        kind, data, _ = table.columns[SPELLED_ROWS]
        while at < table.tokens:
            file = self._open()
            count = min(table.tokens - at, self._limit - file.tokens)
            file.write(
                table._replace(ends=pack([count])).spelled_as(kind, data[at * kind.size : (at + count) * kind.size])
            )
            at += count
            if file.tokens == self._limit and self._target.shard_tokens:
                self._close(Mark(number, at))

    def _put_documents(self, number: int, table: Table, at: int) -> None:
        if not at and (file := self._open()).tokens + table.tokens <= self._limit:
            file.write(table)
            return
        ends = unpack(table.ends)
        table = table._replace(columns={name: column.with_ends() for name, column in table.columns.items()})
        while at < len(ends):
            file, start = self._open(), ends[at - 1] if at else 0
            stop = bisect_right(ends, start + max(self._limit - file.tokens, 0), at)
            if stop == at and file.tokens:
                self._close(Mark(number, at))
                continue
            file.write(table.take(slice(at, at := max(stop, at + 1))))

    def _hold_part(self, number: int, part: Table) -> None:
        with reporting_failure(self._target.path):
            if self._held is None:
                self._held = temporary_file(self._target.directory or ".")
                self._held_tokens, self._held_from = [], Mark(number)
            pickle.dump(part._replace(totals=Totals(), start=None), self._held)
            self._held_tokens.append(part.tokens)
            if part.continues:
                return
            if (written := self._open().tokens) and sum(self._held_tokens) > max(self._limit - written, 0):
                self._close(self._held_from)
            self._held.seek(0)
            for _ in self._held_tokens:
                self._open().write(pickle.load(self._held))
            self._held.close()
            self._held = None
