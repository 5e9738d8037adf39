"""The one form that rows have, from the encoder to the sink."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from tokcli.core.errors import InputError, flag
from tokcli.corpus.blocks import Totals
from tokcli.corpus.losses import Location
from tokcli.engine.kernels.blocks import pack, take_ranges, unpack
from tokcli.engine.kernels.rows import Column, Kind, Rows, ends_of, lengths_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

TRAIN, VAL = "train", "val"
IDS, LABELS, MASK, LENGTHS = "input_ids", "labels", "attention_mask", "seq_lengths"
SPELLED_ROWS = ""  # This is the only column of a table that a sink has turned into its bytes.

LINE_BITS = 40  # An origin is the number of an input, above that of a line.

Schema = Mapping[str, Kind]

# A preference pair has these in place of the ids and the labels.
PREFERENCE_IDS, PREFERENCE_LABELS = ("chosen_ids", "rejected_ids"), ("chosen_labels", "rejected_labels")
PREFERENCE: Schema = {
    **dict.fromkeys((*PREFERENCE_IDS, *PREFERENCE_LABELS), Kind.INTEGERS),
    **dict.fromkeys(("prompt", "chosen", "rejected"), Kind.JSON),
}


class Table(NamedTuple):
    """Named ragged columns for some rows, with their origins and totals. Or one part of a long document's row."""

    columns: dict[str, Column]
    ends: bytes  # of the rows, in the tokens that they count for
    totals: Totals
    documents: list[int] | None = None  # Each row is from this example of its block, unless each gave one.
    start: Location | None = None  # of the first row, where a later stage may have to name it
    split: str = TRAIN
    resumes: bool = False
    continues: bool = False
    is_preference: bool = False
    is_blank: bool = False  # The text of this part gave no ids of its own.
    is_uncut: bool = False  # This is a part whose row has yet to be cut.
    text_sizes: bytes | None = None  # of each example, where a mixture is measured by them
    # Runs of origins, with one for each row; or a column, in which a packed row has one for each of its documents.
    origins: list[range] | Column | None = None
    trace: Any = None  # From a worker, this is what the origins are worked out from.

    @classmethod
    def of(cls, rows: Rows, totals: Totals | None = None, **others: Column) -> "Table":
        return cls({IDS: Column(Kind.INTEGERS, *rows), **others}, rows.ends, totals or Totals())

    @classmethod
    def empty(cls, totals: Totals) -> "Table":
        """A table with no rows still carries figures to the sink."""
        return cls({}, b"", totals)

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> "Table":
        """Return the rows of tables that have the same columns. The parts of a long row become one."""
        import numpy as np

        def joined_ends(all_ends: list[bytes]) -> bytes:
            arrays = [np.frombuffer(ends, np.uint32) for ends in all_ends]
            starts = np.cumsum([0, *(ends[-1] for ends in arrays)], dtype=np.int64)
            if starts[-1] >> 29:
                raise InputError(
                    f"a row of over 500 million tokens has to be held whole here; choose a smaller {flag('--unit')}"
                )
            shifted = (ends + np.uint32(start) for ends, start in zip(arrays, starts, strict=False))
            return b"".join(ends.tobytes() for ends, table in zip(shifted, tables, strict=True) if not table.continues)

        def column(name: str, kind: Kind) -> Column:
            parts = [table.columns[name] for table in tables]
            return Column(kind, b"".join(part.data for part in parts), joined_ends([part.ends for part in parts]))

        if len(tables) == 1:
            return tables[0]
        columns = {name: column(name, kind) for name, kind in tables[0].schema.items()}
        joined = cls(columns, joined_ends([table.ends for table in tables]), Totals(), split=tables[0].split)
        if any(table.origins is None or table.is_part for table in tables):
            return joined
        origins = [table.origin_column() for table in tables]
        data, ends = b"".join(one.data for one in origins), joined_ends([one.ends for one in origins])
        return joined._replace(origins=Column(Kind.SPANS, data, ends))

    @property
    def size(self) -> int:
        return len(self.ends) // 4

    @property
    def tokens(self) -> int:
        return unpack(self.ends)[-1] if self.ends else 0

    @property
    def schema(self) -> Schema:
        return {name: column.kind for name, column in self.columns.items()}

    @property
    def is_part(self) -> bool:
        return self.resumes or self.continues

    def rows(self, name: str = IDS) -> Rows:
        """Return a column of numbers. One that the table lacks has no rows."""
        return Rows(*self.columns[name][1:]) if name in self.columns else Rows(b"", b"")

    def spelled_as(self, kind: Kind, data: bytes) -> "Table":
        return self._replace(columns={SPELLED_ROWS: Column(kind, data, b"" if kind is Kind.LINES else self.ends)})

    def take(self, rows: "NDArray[Any] | slice") -> "Table":
        """Return these rows, which are given by their numbers or as a mask. They have no totals."""
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        origins = None if self.origins is None else self.origin_column().take(rows)
        return Table(columns, ends_of(lengths_of(self.ends)[rows]), Totals(), split=self.split, origins=origins)

    def between(self, first: int, stop: int) -> "Table":
        """Return a run of rows, in a time that does not grow with the others."""

        def cut(kind: Kind, data: bytes, ends: bytes) -> Column:
            own = unpack(ends)
            start, end = own[first - 1] if first else 0, own[stop - 1] if stop else 0
            return Column(kind, data[start * kind.size : end * kind.size], pack(at - start for at in own[first:stop]))

        origins = self.origins
        if isinstance(origins, list):
            runs = zip(origins, accumulate(map(len, origins), initial=0), strict=False)
            origins = [run[max(first - at, 0) : stop - at] for run, at in runs if first < at + len(run) and at < stop]
        elif origins:
            origins = cut(*origins)
        columns = {name: cut(*column.with_ends()) for name, column in self.columns.items()}
        return Table(columns, cut(Kind.BYTES, b"", self.ends).ends, Totals(), split=self.split, origins=origins)

    def with_origins(self, origins: "NDArray[Any]") -> "Table":
        """There is one for each row."""
        import numpy as np

        ends = np.arange(1, len(origins) + 1, dtype=np.uint32)
        return self._replace(origins=Column(Kind.SPANS, origins.astype(np.int64).tobytes(), ends.tobytes()))

    def origin_runs(self) -> "Sequence[range | NDArray[Any]]":
        if not isinstance(self.origins, Column):
            return self.origins or []
        import numpy as np

        return [np.frombuffer(self.origins.data, np.int64)]

    def origin_column(self) -> Column:
        if isinstance(self.origins, Column):
            return self.origins
        import numpy as np

        runs = [np.arange(run.start, run.stop) for run in self.origins or [range(self.size)]]
        return self.with_origins(np.concatenate(runs)).origin_column()

    def head(self, tokens: int) -> "Table":
        """Return the first tokens of a table that has one row, as a row that ends there."""
        columns = {name: column.head(tokens) for name, column in self.columns.items()}
        return self._replace(columns=columns, ends=pack([tokens]), continues=False)

    def to_records(self, schemas: Sequence[Schema]) -> "tuple[bytes, NDArray[Any]]":
        """Return the rows as bytes that can be moved one by one, and the size of each.

        A row starts with its origin. If it has several columns, the place of its schema among the `schemas` follows,
        and each cell's size.
        """
        import numpy as np

        sizes = [lengths_of(ends) * np.uint32(kind.size) for kind, _, ends in self.columns.values()]
        heads = np.frombuffer(self.origin_column().data, np.uint32).reshape(-1, 2)
        if len(sizes) > 1:
            heads = np.column_stack([heads, np.full(self.size, schemas.index(self.schema), np.uint32), *sizes])
        pieces = np.stack([np.full(self.size, 4 * heads.shape[1], np.uint32), *sizes])
        starts = pieces.cumsum(dtype=np.uint32).reshape(pieces.shape) - pieces
        data = b"".join((heads.tobytes(), *(column.data for column in self.columns.values())))
        return take_ranges(data, starts.T.tobytes(), pieces.T.tobytes()), pieces.sum(axis=0, dtype=np.uint32)

    @classmethod
    def of_records(cls, data: bytes, sizes: "NDArray[Any]", ends: bytes, schemas: Sequence[Schema]) -> "Table":
        """This undoes `to_records`, for at least one row."""
        import numpy as np

        starts, columns, has_several = sizes.cumsum(dtype=np.uint32) - sizes, {}, len(schemas[0]) > 1
        schema = schemas[unpack(data[8:12])[0] if has_several else 0]
        head_sizes = np.full_like(starts, 8 + 4 * (len(schema) + 1) * has_several)
        heads = np.frombuffer(take_ranges(data, starts.tobytes(), head_sizes.tobytes()), np.uint32).reshape(
            len(sizes), -1
        )
        starts += head_sizes
        for (name, kind), cell_sizes in zip(
            schema.items(), heads.T[3:] if has_several else [sizes - head_sizes], strict=False
        ):
            cells = take_ranges(data, starts.tobytes(), cell_sizes.tobytes())
            columns[name] = Column(kind, cells, ends_of(cell_sizes // kind.size))
            starts += cell_sizes
        return cls(columns, ends, Totals()).with_origins(np.frombuffer(heads[:, :2].tobytes(), np.int64))
