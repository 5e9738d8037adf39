"""The .ds files of datatrove, which nanotron reads.

The .ds file is bare ids. Its .index has the token at which each document ends, as 64-bit numbers. Its .metadata has
three lines: the tokenizer's name and an id's width, the number of tokens, and that number for people.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from tokcli.core.background import Background
from tokcli.core.errors import InputError, flag
from tokcli.corpus.skipped import HELD_OUT_FOLDER
from tokcli.corpus.sources import Source
from tokcli.dataset.formats.base import BinaryFormat, Contents, Header, RowWriter
from tokcli.rows.table import Table
from tokcli.storage import files
from tokcli.storage.local import PendingFile
from tokcli.storage.output import FileWriter, Writer

_SLICE = 1 << 18  # entries handled at a time


class Datatrove(BinaryFormat):
    """nanotron takes every *.ds of a folder, so held-out shards get a folder of their own."""

    suffixes = (".ds",)
    held_out_folder = HELD_OUT_FOLDER
    names_tokenizer = True

    def file_names(self, name: str) -> tuple[str, ...]:
        return name, f"{name}.index", f"{name}.metadata"

    def stem_and_suffix(self, name: str) -> tuple[str, str]:
        return name.removesuffix(".ds"), ".ds"

    def writer(
        self, out: Writer, contents: Contents, others: Sequence[PendingFile], background: Background
    ) -> RowWriter:
        return _Writer(out, contents, *others)

    def read_header(self, source: Source, head: bytes, width: int) -> Header:
        """The width of an id follows from the size of the .ds file."""
        import numpy as np

        path = self.index_path(source)
        try:
            ends = np.frombuffer(files.mapped(path) if files.size(path) else b"", "<i8")
        except OSError as error:
            raise InputError(
                f"cannot read {path}: {error.strerror}; give {flag('--input-format', 'bin')} to do without it"
            ) from None
        except ValueError:
            raise _damaged(path, "it is cut short") from None
        tokens = int(ends[-1]) if len(ends) else 0
        if source.size not in (2 * tokens, 4 * tokens):
            raise _damaged(path, "it does not fit the size of its ids")
        return Header(0, "<u2" if source.size == 2 * tokens else "<u4", tokens, _in_order(ends, path))


def _in_order(all_ends: Any, path: str) -> Iterator[Any]:
    for at in range(0, len(all_ends), _SLICE):
        ends, before = all_ends[at : at + _SLICE], all_ends[at - 1] if at else 0
        if ends[0] < before or (ends[1:] < ends[:-1]).any() or ends[-1] > all_ends[-1]:
            raise _damaged(path, "its documents are out of order")
        yield ends


def _damaged(path: str, problem: str) -> InputError:
    return InputError(f"{path}: {problem}; copy the files again, or give {flag('--input-format', 'bin')} to ignore it")


class _Writer(RowWriter):
    """Writes the end of each document to the index as it comes, and the metadata last."""

    def __init__(self, out: Writer, contents: Contents, index: PendingFile, metadata: PendingFile) -> None:
        super().__init__(out)
        self._contents, self._index, self._metadata = contents, FileWriter(index, Background()), metadata
        self._tokens = 0

    def write(self, table: Table) -> None:
        import numpy as np

        super().write(table)
        if not table.continues:
            self._index.write((np.frombuffer(table.ends, np.uint32).astype("<i8") + self._tokens).tobytes())
        self._tokens += table.tokens

    def complete(self, tokens: int) -> None:
        power = min((len(str(tokens)) - 1) // 3, 4)
        short = f"{tokens / 1000**power:.3g} {' kMGT'[power].strip()}T"
        lines = f"{self._contents.tokenizer_name or ''}|{self._contents.width}\n{tokens}\n{short}"
        self._metadata.write_at(0, lines.encode(errors="surrogateescape"))


FORMAT = Datatrove()
