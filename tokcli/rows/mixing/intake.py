"""The first stage of a mixture: it takes tables in, and keeps notes from which --resume goes on."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from tokcli.corpus.blocks import Totals
from tokcli.corpus.checksums import InputChecksums, InputsRead
from tokcli.rows.mixing.mixture import Mixture
from tokcli.rows.mixing.numbering import Numbering, SourceCounts
from tokcli.rows.mixing.quotas import Bands, Log, logged, new_log, shuffled
from tokcli.rows.mixing.sorter import Readable, Run, Writable, checksum_of, new_sorter
from tokcli.rows.table import Schema, Table
from tokcli.storage import files
from tokcli.storage.output import append, atomic_output


class Checkpoints:
    """A file with a line for the job, and one for each run with the state after it. Only its own build reads it."""

    def __init__(self, directory: str, job: Any, inputs: InputChecksums) -> None:
        self._path, self._job, self.inputs = os.path.join(directory, "checkpoints"), job, inputs

    def restore(self, file: Readable) -> list[dict[str, Any]]:
        """Return the notes of the runs that can stay: those that are intact, if the input is the same."""
        kept = []
        for note in self._notes():
            run = Run(*note["run"])
            if checksum_of(file, run.directory_at, run.end) != note["checksum"]:
                break
            kept.append(note)
        while kept and kept[-1]["is_in_document"]:
            kept.pop()
        if kept and not self.inputs.start_with(InputsRead(*kept[-1]["read"])):
            kept = []
        with atomic_output(self._path) as write:
            write(b"".join(map(_line, (self._job, *kept))))
        return kept

    def add(self, note: dict[str, Any], checksum: str) -> None:
        append(self._path, _line(note | {"checksum": checksum}), syncs=False)

    def _notes(self) -> Iterator[dict[str, Any]]:
        try:
            with files.open_binary(self._path) as stream:
                if json.loads(stream.readline()) == self._job:
                    yield from map(json.loads, stream)
        except (OSError, ValueError):  # A kill may have cut the last line short.
            return


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


class Intake:
    """Numbers the rows, and writes them to a log; or, for a plain shuffle, to the sorter's runs."""

    def __init__(
        self,
        mixture: Mixture,
        schemas: Sequence[Schema],
        file: Writable,
        threads: int,
        firsts: Sequence[int] = (),
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self._mixture, self._checkpoints = mixture, checkpoints
        self._writer = (new_log if mixture.has_quotas else new_sorter)(file, threads, is_checked=bool(checkpoints))
        self._numbering, self.bands = Numbering(mixture, schemas, firsts), Bands(mixture)
        self.totals, self.blocks = Totals(), 0  # that have been taken in
        if checkpoints and (notes := checkpoints.restore(file)):
            self._writer.runs += [Run(*note["run"]) for note in notes]
            self._numbering.counts = [SourceCounts(*counts) for counts in notes[-1]["counts"]]
            self.totals, self.blocks = Totals.from_json(notes[-1]["totals"]), notes[-1]["blocks"]
            self.bands.add_logged(self.log.entries() if mixture.has_quotas else ())

    @property
    def counts(self) -> list[SourceCounts]:
        return self._numbering.counts

    @property
    def runs(self) -> list[Run]:
        return self._writer.runs

    @property
    def log(self) -> Log:
        return Log(self._writer.file, self.runs)

    def take(self, tables: Iterable[Table]) -> None:
        mixture, is_flushed = self._mixture, bool(self.runs)
        try:
            for table in tables:
                self.totals.add(table.totals)
                self.blocks += 1
                if table.size:
                    rows = self._numbering.add(table)
                    self._writer.add(logged(rows, self.bands, mixture) if mixture.has_quotas else shuffled(rows))
                if is_flushed := self._writer.is_full:
                    self._flush(is_in_document=table.continues)
            if not is_flushed:
                self._flush(is_in_document=False)
            self._writer.wait()
        finally:
            self._writer.stop()

    def _flush(self, *, is_in_document: bool) -> None:
        if not self._checkpoints:
            self._writer.flush()
            return
        self.totals.losses.fix_places()
        note = {
            "counts": list(self.counts),
            "totals": self.totals.to_json(),
            "blocks": self.blocks,
            "is_in_document": is_in_document,
            "read": self._checkpoints.inputs.read_so_far(),
        }
        self._writer.flush(partial(self._note, len(self.runs), note))

    def _note(self, number: int, note: dict[str, Any], checksum: str) -> None:
        assert self._checkpoints
        self._checkpoints.add(note | {"run": self.runs[number]}, checksum)
