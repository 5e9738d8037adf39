"""The task that turns another task's columns into the bytes of a file, so that workers do that too."""

from collections.abc import Callable, Sequence
from itertools import chain, pairwise, repeat
from typing import Any

import orjson

from tokcli.corpus.blocks import Block, ParsedBlock
from tokcli.dataset.encoded import EncodedBlock
from tokcli.dataset.formats import RECORD_FORMATS
from tokcli.dataset.formatters import new_formatter
from tokcli.errors import UsageError, quote
from tokcli.execution.task import Task
from tokcli.kernels.blocks import unpack
from tokcli.kernels.id_formatter import IdFormatter
from tokcli.kernels.rows import IGNORED, Rows
from tokcli.tasks.columns import Columns, ColumnTask
from tokcli.tasks.long_rows import LongBlock, Pieces

CELL_SEPARATOR = b",\t"
_AS_LINE = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY


class FormattingTask(Task[EncodedBlock]):
    """Runs a column task on a block, and spells the result in the output format."""

    def __init__(
        self,
        columns: ColumnTask,
        format_: str | None,
        width: int,
        keep: Sequence[str] = (),
        pack: int | None = None,
        *,
        measures_text: bool = False,
    ) -> None:
        """With no format, the tokens are only counted. `keep` names the blocks' kept values."""
        self.columns, self.holds_gil, self._keep, self.pack = columns, columns.holds_gil, keep, pack
        self.threads_that_gain = columns.threads_that_gain
        self.format, self.width, self.measures_text = format_, width, measures_text
        self.formatter, self._has_records = new_formatter(format_, columns.pipeline, width), format_ in RECORD_FORMATS
        no_label = self._no_label = columns.largest_vocab_size  # It stands for -100, which has no place in a table.
        self._numbers = IdFormatter(lambda id_, *_: b"%d" % (IGNORED if id_ == no_label else id_), no_label + 1, ",")

    def new_worker(self) -> Callable[[Block], EncodedBlock]:
        encode = self.columns.new_encoder()

        def work(block: Block) -> EncodedBlock:
            encoded = formatted(parsed := block.parse())
            if not self.measures_text:
                return encoded
            return encoded._replace(text_sizes=parsed.documents.sizes(self.columns.documents_each))

        def formatted(parsed: ParsedBlock) -> EncodedBlock:
            columns, resumes, continues = encode(parsed), parsed.documents.resumes, parsed.documents.continues
            if not (resumes or continues):
                return self.whole_rows(columns, parsed)
            if self.columns.template.max_length is None:
                data = self.formatter.part(columns.ids, resumes=resumes, continues=continues)
                return EncodedBlock(data, columns.ids.ends, columns.totals, resumes, continues, columns.is_blank)
            return EncodedBlock(b"", b"", columns.totals, resumes, continues, uncut=(columns.ids.ids, parsed.locate(0)))

        return work

    def whole_rows(self, columns: Columns, block: ParsedBlock | None = None) -> EncodedBlock:
        """Rows with more than ids are JSON Lines. The block is needed only where it has kept values or records."""
        kept = columns.kept
        encoded = EncodedBlock(b"", columns.token_ends or columns.ids.ends, columns.totals, documents=kept)
        if block and kept:
            encoded = encoded._replace(start=block.locate(kept[0]), is_preference=columns.is_preference)
        if not (self._has_records and (columns.labels or columns.details or self._keep or self.pack)):
            return encoded._replace(data=self.formatter.whole(columns.ids))
        if columns.labels and not (columns.details or self._keep or self.pack):
            return encoded._replace(data=self._with_labels(columns.ids, columns.labels))
        named = self._named(columns, block)
        if any(isinstance(cell, Pieces) for cell in named.get("offsets", [])[:1]):
            return LongBlock._make((_in_pieces(named), *encoded[1:]))
        if self.pack:  # JSON has no tab of its own, so the packer finds each value without parsing any.
            cells = [[_json({name: value})[1:-1] for value in column] for name, column in named.items()]
            lines = (b"{%b}\n" % CELL_SEPARATOR.join(row) for row in zip(*cells, strict=True))
            return encoded._replace(data=b"".join(lines))
        records = (dict(zip(named, row, strict=True)) for row in zip(*named.values(), strict=True))
        return encoded._replace(data=b"".join([orjson.dumps(record, option=_AS_LINE) for record in records]))

    def _with_labels(self, ids: Rows, labels: Rows) -> bytes:
        """This gives what `_named` leads to, in kernels that leave the GIL to the other threads."""
        import numpy as np

        codes = np.minimum(np.frombuffer(labels.ids, np.uint32), self._no_label).tobytes()
        firsts = self._numbers.spell(ids, b'{"input_ids":[', b"],\n").split(b"\n")
        seconds = self._numbers.spell(Rows(codes, labels.ends), b'"labels":[', b"]}\n").split(b"\n")
        return b"".join(chain.from_iterable(zip(firsts[:-1], seconds, repeat(b"\n"))))

    def _named(self, columns: Columns, block: ParsedBlock | None) -> dict[str, list[Any]]:
        named = {} if columns.is_preference else {"input_ids": _arrays(columns.ids)}
        named |= columns.details or {}
        if columns.labels:
            named["labels"] = _arrays(columns.labels)
        if self._keep and block:
            values = block.kept_values()[:: self.columns.documents_each]
            values = values if columns.kept is None else [values[index] for index in columns.kept]
            for at, name in enumerate(self._keep):
                if name in named or (self.pack and name == "seq_lengths"):
                    raise UsageError(f"the rows have a column {quote(name)} of their own; leave it out of --keep")
                named[name] = [orjson.Fragment(row[at]) for row in values]
        return named


def _in_pieces(named: dict[str, list[Any]]) -> Pieces:
    pieces = Pieces()
    for row in zip(*named.values(), strict=True):
        for at, (name, cell) in enumerate(zip(named, row, strict=True)):
            pieces += [b"," if at else b"{", _json(name), b":", *(cell if isinstance(cell, Pieces) else [_json(cell)])]
        pieces.append(b"}\n")
    return pieces


def _json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def _arrays(rows: Rows) -> list[Any]:
    import numpy as np

    ids = np.frombuffer(rows.ids, np.int32)
    return [ids[start:end] for start, end in pairwise((0, *unpack(rows.ends)))]
