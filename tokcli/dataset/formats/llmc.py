"""The shards of llm.c: a header, and then the ids."""

import struct
from collections.abc import Sequence

from tokcli.core.background import Background
from tokcli.core.errors import InputError, OutputError, flag, plural
from tokcli.corpus.sources import Source
from tokcli.dataset.formats.base import BinaryFormat, Contents, Header, RowWriter
from tokcli.rows.table import Table
from tokcli.storage.local import PendingFile
from tokcli.storage.output import Writer

_HEADER_SIZE = 1024
_MAX_TOKENS = (1 << 31) - 1
_USUAL_BATCH = 64 * 1024
# The magic number and the version for each width: GPT-2's variant, and Llama 3's.
_STARTS = {2: struct.pack("<2i", 20240520, 1), 4: struct.pack("<2i", 20240801, 7)}


class Llmc(BinaryFormat):
    """Its documents start with their separator."""

    suffixes = (".bin",)
    is_flat = True
    separator = "bos"

    def header(self, tokens: int, width: int) -> bytes:
        if tokens > _MAX_TOKENS:
            raise OutputError(
                f"an llm.c shard holds at most {_MAX_TOKENS:,} tokens; add {flag('--shard-tokens', '100000000')}"
            )
        return (_STARTS[width] + struct.pack("<i", tokens)).ljust(_HEADER_SIZE, b"\0")

    def writer(
        self, out: Writer, contents: Contents, others: Sequence[PendingFile], background: Background
    ) -> RowWriter:
        return _Writer(out)

    def advice(self, least_tokens: int, shard_tokens: int | None) -> str | None:
        if least_tokens <= _USUAL_BATCH < (shard_tokens or least_tokens + 1):
            return f"One shard has only {plural(least_tokens, 'token')}; llm.c needs more than a batch in each"
        return None

    def recognises(self, head: bytes) -> bool:
        return head[:8] in _STARTS.values() and not any(head[12:_HEADER_SIZE])

    def read_header(self, source: Source, head: bytes, width: int) -> Header:
        self.require_header(source, head)
        if len(head) < _HEADER_SIZE:
            raise InputError(f"{source.name}: it ends inside its header; copy the file again")
        width = next(width for width, start in _STARTS.items() if head.startswith(start))
        return Header(_HEADER_SIZE, f"<u{width}", struct.unpack_from("<I", head, 8)[0])


class _Writer(RowWriter):
    """Stops as soon as the header could not count the ids."""

    _tokens = 0

    def write(self, table: Table) -> None:
        self._tokens += table.tokens
        FORMAT.header(self._tokens, 2)
        super().write(table)


FORMAT = Llmc()
