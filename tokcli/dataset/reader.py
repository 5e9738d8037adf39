"""A stored dataset as one run of tokens and one list of documents, whatever its format and whoever wrote it."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tokcli.core.errors import InputError, quote
from tokcli.dataset.files import IdFile
from tokcli.dataset.shards import Array, BinaryShard, ParsedShard, ShardReader
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.rows.table import LINE_BITS, Table


class Dataset:
    """Some shards, in order. Opening it reads none of those that a manifest lists."""

    def __init__(self, files: Sequence[IdFile], pipeline: Pipeline | None) -> None:
        self.files, self.pipeline, self.shards = files, pipeline, list[ShardReader]()
        spills: dict[int, Any] = {}
        for before, file in zip([None, *files], files, strict=False):
            source = file.source
            if not source.is_repeatable:
                raise InputError(f"{source.name} can be read only once; save it to a file")
            # Other tools fill their flat shards to the token too.
            runs_on = before and (
                before.continues or (not (before.listing or file.listing) and _kin(before) == _kin(file))
            )
            if file.format.is_binary and not source.has_compression_suffix:
                self.shards.append(BinaryShard(file, pipeline, self.shards[-1] if runs_on else None))
            else:
                self.shards.append(ParsedShard(file, pipeline, spills, bool(before and before.continues)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.files, self.pipeline)

    @cached_property
    def token_starts(self) -> list[int]:
        """These are the tokens before each shard, and then all."""
        return list(accumulate((shard.tokens for shard in self.shards), initial=0))

    @cached_property
    def document_starts(self) -> list[int]:
        return list(accumulate((shard.documents - shard.resumes for shard in self.shards), initial=0))

    @property
    def tokens(self) -> int:
        return self.token_starts[-1]

    @property
    def documents(self) -> int:
        return self.document_starts[-1]

    def shard_of(self, document: int) -> tuple[int, int]:
        """Return the shard in which a document starts, and its number there."""
        at = bisect_right(self.document_starts, document) - 1
        return at, document - self.document_starts[at] + self.shards[at].resumes

    def document_at(self, token: int) -> int:
        at = bisect_right(self.token_starts, token) - 1
        shard = self.shards[at]
        return self.document_starts[at] + shard.document_at(token - self.token_starts[at]) - shard.resumes

    def ids_of(self, document: int, within: range | None = None) -> bytes:
        """Return a document's ids, or those of them that are `within` some tokens of the dataset."""
        (at, number), pieces = self.shard_of(document), []
        while True:
            start, stop = (shard := self.shards[at]).span(number)
            if within:
                first = self.token_starts[at]
                start, stop = max(start, within.start - first), min(stop, within.stop - first)
            pieces += [shard.ids(start, stop).astype(np.uint32).tobytes()] if start < stop else []
            if number + 1 < shard.documents or at + 1 == len(self.shards) or not self.shards[at + 1].resumes:
                return b"".join(pieces)
            at, number = at + 1, 0

    def tables(self, shards: Iterable[int] | None = None) -> Iterator[tuple[int, Table]]:
        """Yield the documents of all shards or some, with their origins, and with each table its shard's number."""
        for at in range(len(self.shards)) if shards is None else shards:
            shard, number = self.shards[at], 0
            continues = at + 1 < len(self.shards) and self.shards[at + 1].resumes
            for table in _with_ends_alone(shard.tables(), shard.resumes, continues):
                origins = self.origins(at, number, number + table.size)
                yield at, table.with_origins(origins)._replace(split=shard.file.split)
                number += table.size - table.continues

    def origin(self, document: int) -> dict[str, Any]:
        at, number = self.shard_of(document)
        return self.place(int(self.origins(at, number, number + 1)[0]))

    def documents_from(self, pattern: str) -> Array:
        """Return the numbers of the documents whose source matches a pattern, or lies in a folder that does."""
        names = [str(entry["name"]) for entry in self.inputs]
        is_wanted = np.array(
            [fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('/')}/*") for name in names]
        )
        origins = (self.origins(at, shard.resumes, shard.documents) for at, shard in enumerate(self.shards))
        if not len(numbers := np.flatnonzero(np.concatenate([is_wanted[some >> LINE_BITS] for some in origins]))):
            raise InputError(
                f"{self.shards[0].name} has no document from {quote(pattern)}; name a source such as {names[0]}"
            )
        return numbers

    def place(self, origin: int) -> dict[str, Any]:
        """Return the source and the line of an origin. A slice has counted its lines from its own start."""
        number, line = divmod(origin, 1 << LINE_BITS)
        entry = self.inputs[number]
        if (before := self._lines_before.get((entry["name"], entry.get("start", 0)))) is None and entry.get("start"):
            return {"source": entry["name"], "line": line, "after_byte": entry["start"]}
        return {"source": entry["name"], "line": line + (before or 0)}

    @property
    def inputs(self) -> list[dict[str, Any]]:
        """These are the manifests' inputs. A shard that has no origins is its documents' input itself."""
        return self._numbered_inputs[0]

    @cached_property
    def _numbered_inputs(self) -> tuple[list[dict[str, Any]], list[int]]:
        inputs, firsts, by_manifest = list[dict[str, Any]](), [], dict[str, int]()
        for file in self.files:
            if file.listing and file.listing.path not in by_manifest:
                by_manifest[file.listing.path] = len(inputs)
                inputs += file.listing.manifest.inputs or [{"name": "--text"}]
        for shard, file in zip(self.shards, self.files, strict=True):
            if file.listing and shard.has_origins:
                firsts.append(by_manifest[file.listing.path] + file.listing.shard.first_input)
            else:
                firsts.append(len(inputs))
                inputs.append({"name": os.path.basename(shard.name), "bytes": file.source.size})
        return inputs, firsts

    @cached_property
    def _lines_before(self) -> dict[tuple[str, int], int]:
        known: dict[tuple[str, int], int] = {}
        for entry in sorted((entry for entry in self.inputs if "lines" in entry), key=lambda entry: entry["start"]):
            if (before := known.get((entry["name"], entry["start"]), None if entry["start"] else 0)) is not None:
                known[entry["name"], entry["start"] + entry["bytes"]] = before + entry["lines"]
        return known

    def origins(self, shard: int, first: int, stop: int) -> Array:
        origins = self.shards[shard].origins(first, stop)
        return (np.arange(first, stop) + 1 if origins is None else origins) + (
            self._numbered_inputs[1][shard] << LINE_BITS
        )


def _kin(file: IdFile) -> object:
    """Another tool's shards of one run have one name, but for their numbers."""
    return re.sub("[0-9]+", "", file.source.name)


def _with_ends_alone(tables: Iterator[Table], resumes: bool, continues: bool) -> Iterator[Table]:
    """Make a part of a shard's first document if it `resumes` one, and of its last if that `continues`."""
    table = next(tables, None)
    while table:
        following = next(tables, None)
        opens, closes = resumes or table.resumes, (continues and not following) or table.continues
        for first, stop in pairwise(sorted({0, int(opens), table.size - closes, table.size})):
            piece = table if stop - first == table.size else table.between(first, stop)
            yield piece._replace(resumes=opens and not first, continues=closes and stop == table.size)
        table, resumes = following, False
