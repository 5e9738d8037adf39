"""Where each row came from: the number of its input, and the line at which its document starts.

A worker that reads a range from the middle of a file does not know its first line. So it counts its line ends, and
the lines are added up in order. A slice counts from its own start.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tokcli.corpus.blocks import Extent, ParsedBlock
from tokcli.corpus.sources import Source
from tokcli.engine.kernels.blocks import count_lines
from tokcli.rows.table import LINE_BITS, Table


class Trace(NamedTuple):
    """What a worker knows of the origins of a block's examples."""

    files: list[tuple[str, Sequence[int]]]  # Each has its name, and the line of each example.
    extent: Extent | None
    resumes: bool

    @classmethod
    def of(cls, block: ParsedBlock, documents_each: int) -> "Trace":
        files = [
            (name, lines if type(lines) is range and documents_each == 1 else _as_range(lines[::documents_each]))
            for name, lines, *_ in block.origins
        ]
        return cls(files, block.extent, block.documents.resumes)


def _as_range(lines: Sequence[int]) -> Sequence[int]:
    if isinstance(lines, range) or not len(lines):
        return lines
    run = range(lines[0], lines[0] + len(lines))
    return run if run[-1] == lines[-1] and list(run) == list(lines) else list(lines)


class Tracer:
    """Takes a job's traces in order. In an archive, whose members are not inputs, documents are numbered instead."""

    def __init__(self, sources: Sequence[Source], first_input: int) -> None:
        self._sources = {source.name: (number, source) for number, source in enumerate(sources, first_input)}
        self._name, self._offset, self._lines = "", 0, 0  # So far has the latest file been counted.
        self._latest, self._unlisted = 0, (first_input,)  # `--text` has no source.

    def traced(self, table: Table) -> Table:
        runs, table = self.origins(table.trace), table._replace(trace=None)
        if table.documents is None and all(isinstance(run, range) for run in runs):
            return table._replace(origins=runs)
        import numpy as np

        arrays = (np.arange(run.start, run.stop) if isinstance(run, range) else run for run in runs)
        origins = np.concatenate([np.zeros(0, np.int64), *arrays])
        return table.with_origins(origins if table.documents is None else origins[table.documents])

    def origins(self, trace: Trace) -> list[Any]:
        before, runs = self._lines_before(trace.extent) if trace.extent else 0, list[Any]()
        if trace.resumes and self._latest:
            return [range(self._latest, self._latest + 1)]
        for name, lines in trace.files:
            if not len(lines):
                continue
            if known := self._sources.get(name):
                first = known[0] << LINE_BITS
            else:
                first = self._sources.get(name.partition("!/")[0], self._unlisted)[0] << LINE_BITS
                first = self._latest if self._latest >> LINE_BITS == first >> LINE_BITS else first
                lines = range(1, len(lines) + 1)
            if isinstance(lines, range) and lines.step == 1:
                runs.append(range(first + before + lines.start, first + before + lines.stop))
            else:
                import numpy as np

                runs.append(np.array(lines, np.int64) + (first + before))
            self._latest = int(runs[-1][-1])
        return runs

    def _lines_before(self, extent: Extent) -> int:
        source = self._sources[extent.name][1]
        if extent.name != self._name or extent.start < self._offset:
            self._name, self._offset, self._lines = extent.name, source.start, 0
        assert source.file
        # No extent has a table's header, or a record that was too large to be read.
        before = self._lines + sum(map(count_lines, source.file.chunks_of_range(self._offset, extent.start, 1 << 20)))
        self._offset, self._lines = extent.end, before + extent.line_ends
        return before
