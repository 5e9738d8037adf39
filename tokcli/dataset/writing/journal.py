"""The notes that a sharded run keeps until it has written its manifest, from which --resume goes on.

The first line says what is being made. Each later line is a finished shard and the place where the next begins.
"""

import json
import os
from typing import Any, NamedTuple

from tokcli.dataset.manifest import Shard
from tokcli.dataset.target import JOURNAL_SUFFIX, MANIFEST, Target
from tokcli.dataset.writing.inputs import InputsRead
from tokcli.storage.output import atomic_output, remove, reporting_failure

FORMAT, VERSION = "tokcli-journal", 1


class Mark(NamedTuple):
    """A place in one split: a chunk's number, and how many of its tokens (if flat) or documents come before."""

    chunk: int = 0
    taken: int = 0


class JournalEntry(NamedTuple):
    shard: Shard
    end: Mark
    read: InputsRead


class Notes(NamedTuple):
    job: Any
    earlier_files: list[str]  # of the runs before, to be removed unless they are written again
    entries: list[JournalEntry]


class Journal:
    def __init__(self, target: Target) -> None:
        self._path = target.beside(f".{os.path.basename(target.manifest_path).removesuffix(MANIFEST)}{JOURNAL_SUFFIX}")

    def read(self) -> Notes:
        """As far as it can be read: a kill may have cut the last line short."""
        notes = Notes(None, [], [])
        try:
            with open(self._path, "rb") as stream:
                first = json.loads(next(stream))
                if (first["format"], first["version"]) == (FORMAT, VERSION):
                    notes = Notes(first["job"], list(map(str, first["earlier_files"])), [])
                    for entry in map(json.loads, stream):
                        whole, later, checksum = entry["read"]
                        read = InputsRead(whole, tuple(map(tuple, later)), checksum)
                        notes.entries.append(JournalEntry(Shard.from_json(entry), Mark(*entry["end"]), read))
        except (OSError, StopIteration, ValueError, LookupError, TypeError):
            pass
        return notes

    def start(self, notes: Notes) -> None:
        first = {"format": FORMAT, "version": VERSION, "job": notes.job, "earlier_files": notes.earlier_files}
        with atomic_output(self._path) as write:
            write(b"".join([json.dumps(first).encode() + b"\n", *map(_line, notes.entries)]))

    def add(self, entry: JournalEntry) -> None:
        with reporting_failure(self._path), open(self._path, "ab") as stream:
            stream.write(_line(entry))

    def remove(self) -> None:
        remove(self._path)


def _line(entry: JournalEntry) -> bytes:
    return json.dumps(entry.shard.to_json() | {"end": entry.end, "read": entry.read}).encode() + b"\n"
