"""The notes that a run keeps until its manifest is in place, from which --resume goes on.

The first line says what is being made. Each later line is a finished shard and the place where the next begins. A last
line says that all files are complete, and are being given their names.
"""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from tokcli.core.errors import InputError, UsageError, flag, stop
from tokcli.corpus.blocks import Totals
from tokcli.corpus.checksums import InputsRead, digest_of
from tokcli.corpus.skipped import journal_path, listed_names
from tokcli.corpus.sources import Source
from tokcli.dataset.manifest import Shard, read_manifest
from tokcli.storage import files
from tokcli.storage.output import append, pending_file, remove

FORMAT, VERSION = "tokcli-journal", 2


class Mark(NamedTuple):
    """A place in one split: a block's number, and how many of its tokens (if flat) or documents come before."""

    block: int = 0
    taken: int = 0


class JournalEntry(NamedTuple):
    """The note of one finished shard, with the state of the job at its end."""

    shard: Shard
    end: Mark
    read: InputsRead
    totals: Totals  # of the blocks since the entry before
    blocks_counted: int  # in this entry's totals and those before


class Notes(NamedTuple):
    """What an earlier run has left in its journal."""

    job: Any = None
    entries: tuple[JournalEntry, ...] = ()
    is_swapping: bool = False


class Journal:
    """Reads and writes the journal file of one dataset."""

    def __init__(self, manifest_path: str, tag: str, *, syncs: bool) -> None:
        self.path, self._tag, self._syncs = journal_path(manifest_path), tag, syncs

    def names(self) -> set[str]:
        """Return the files that this run and those before it have written, in any version of the journal."""
        return listed_names(self.path)

    def read(self) -> Notes:
        """Read as much as is whole, since a kill may have cut the last line short."""
        job, entries, is_swapping = None, [], False
        try:
            with files.open_binary(self.path) as stream:
                first = json.loads(next(stream))
                if (first["format"], first["version"]) == (FORMAT, VERSION):
                    job = first["job"]
                    for line in map(json.loads, stream):
                        is_swapping = "is_swapping" in line
                        entries += [] if "earlier_files" in line else [_entry(line)]
        except (OSError, StopIteration, ValueError, LookupError, TypeError):
            pass
        return Notes(job, tuple(entries), is_swapping)

    def start(self, job: Any, earlier_files: Iterable[str], entries: Iterable[JournalEntry]) -> None:
        first = {"format": FORMAT, "version": VERSION, "job": job, "earlier_files": sorted(earlier_files)}
        file = pending_file(self.path, self._tag, syncs=self._syncs)
        try:
            file.write_at(0, b"".join(map(_line, (first, *map(_entry_json, entries)))))
            file.publish()
        finally:
            file.discard()

    def add(self, entry: JournalEntry) -> None:
        append(self.path, _line(_entry_json(entry)), syncs=self._syncs)

    def claim(self, name: str) -> None:
        """Note a file that will take its name before it is noted as finished."""
        append(self.path, _line({"earlier_files": [name]}), syncs=self._syncs)

    def note_swap(self, names: Iterable[str]) -> None:
        append(self.path, _line({"is_swapping": True, "earlier_files": list(names)}), syncs=self._syncs)

    def remove(self) -> None:
        remove(self.path)


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _entry_json(entry: JournalEntry) -> dict[str, Any]:
    figures = {"totals": entry.totals.to_json(), "blocks_counted": entry.blocks_counted}
    return entry.shard.to_json() | {"end": entry.end, "read": entry.read} | figures


def _entry(line: dict[str, Any]) -> JournalEntry:
    whole, sizes, checksum = line["read"]
    read, totals = InputsRead(whole, tuple(sizes), checksum), Totals.from_json(line["totals"])
    return JournalEntry(Shard.from_json(line), Mark(*line["end"]), read, totals, int(line["blocks_counted"]))


def check_resumed(manifest_path: str, sources: Sequence[Source]) -> None:
    """Stop if `--resume` would take an input out of the dataset. One that was renamed is known by its content."""
    try:
        recorded = read_manifest(manifest_path).inputs
    except InputError:
        return
    # A name is relative to the directory that holds all inputs, which moves as inputs are added.
    paths: defaultdict[str, list[str]] = defaultdict(list)
    for source in sources:
        paths[os.path.basename(source.name)].append(os.path.abspath(source.name))

    @cache
    def digests_of_size(size: object) -> set[str]:
        return {digest_of(source, sys.maxsize) for source in sources if source.size == size and source.is_repeatable}

    def is_given(entry: dict[str, Any]) -> bool:
        name = os.path.normpath(str(entry.get("name")))
        is_named = any(path.endswith(os.sep + name) for path in paths[os.path.basename(name)])
        return is_named or entry.get("xxh3_128") in digests_of_size(entry.get("bytes"))

    if lost := next((entry for entry in recorded if not is_given(entry)), None):
        stop(
            f"{manifest_path} lists {lost.get('name')}, which {flag('--resume', True)} would take out of the dataset; "
            "to add data, name the old inputs and then the new ones, and to replace the dataset, leave out "
            f"{flag('--resume', True)}",
            UsageError,
        )
