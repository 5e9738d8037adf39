"""The records of a benchmark that share a run of words with a dataset, found in one pass and with no index of it.

Both sides are reduced to their letters and digits, in one case and without accents. A run of words is then a string of
bytes to be found. One that has `size + step - 1` bytes holds a window of `size` bytes that starts at a multiple of
`step`, wherever it lies. So only those windows of the dataset are looked up, and each hit is then compared in full.
"""

import string
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from tokcli.engine.kernels.blocks import take_ranges
from tokcli.engine.kernels.id_formatter import IdFormatter
from tokcli.engine.kernels.rows import Rows
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.execution.task import Task
from tokcli.rows.table import Table

Array = NDArray[Any]

# Long windows are rare by chance, so most runs get those. The shortest runs get what fits them.
_WINDOWS = ((24, 16), (16, 8), (8, 6), (8, 1), (4, 1), (1, 1))  # the size and the step
_PAIRS_AT_A_TIME = 1 << 18
_MARGIN = bytes(40)  # A window is read eight bytes at a time, also at the end.
_FACTOR = np.uint64(0x9E3779B97F4A7C15)

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_NOT_LETTERS = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_SPACED = _LOWER.translate(bytes.maketrans(_NOT_LETTERS, b" " * len(_NOT_LETTERS)))
_LETTER, _UNSPACED = r"[[\p{L}\p{N}\p{M}]--[\u0300-\u036f\u02bc]]", r"[\p{Han}\p{Hiragana}\p{Katakana}]"
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}&&{_LETTER}]\p{{M}}*|[{_LETTER}--{_UNSPACED}]+")
_WITHIN_WORDS = regex.compile(r"['’\u02bc\u0300-\u036f]")
_NO_LETTER = regex.compile(rf"(?V1)[^\n{_LETTER}]+")


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())


def _letters(data: bytes) -> bytes:
    """Reduce the runs that are not ASCII. The rest has been reduced token by token."""
    if data.isascii():
        return data
    edges = np.flatnonzero(np.diff(np.frombuffer(data, np.uint8) >= 128, prepend=False, append=False)).astype(np.uint32)
    starts, stops, data = edges[::2], edges[1::2], data + b"\n"
    ranges = [(starts, np.full_like(starts, len(data) - 1)), (stops - starts, np.ones_like(starts))]
    runs = take_ranges(data, *(np.column_stack(pair).tobytes() for pair in ranges))
    runs = _NO_LETTER.sub("", _folded(runs.decode(errors="ignore"))).encode()
    ends = np.flatnonzero(np.frombuffer(runs, np.uint8) == 10) + len(data)
    firsts = np.column_stack([np.append(0, stops), np.append(len(data), ends + 1)]).astype(np.uint32)
    lasts = np.column_stack([np.append(starts, len(data) - 1), np.append(ends, firsts[-1, 1])]).astype(np.uint32)
    return take_ranges(data + runs, firsts.tobytes(), (lasts - firsts).tobytes())


def _eights(data: bytes) -> Array:
    """View the eight bytes from each offset on as a number."""
    return np.ndarray(len(data) - 7, "<u8", data, strides=(1,))


def _hashes(eights: Array, places: Array | slice, size: int) -> Array:
    hashes: Array = (eights[places] & np.uint64((1 << 8 * size) - 1) if size < 8 else eights[places]) * _FACTOR
    for offset in range(8, size, 8):
        hashes ^= eights[offset:][places]
        hashes *= _FACTOR
    return hashes


def _words(texts: Sequence[str]) -> list[bytes]:
    if (text := "\n".join(texts)).isascii():
        return text.encode().translate(_SPACED, b"'").split()
    return list(map(str.encode, _WORD.findall(_WITHIN_WORDS.sub("", _folded(text)))))


def _expanded(firsts: Array, stops: Array) -> tuple[Array, Array]:
    """Return every number of some ranges, and before that the range that each is of."""
    counts = stops - firsts
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) + (firsts - counts.cumsum() + counts)[owners]


class _Windows(NamedTuple):
    """The windows of one size that start in the first `step` bytes of some runs."""

    size: int
    step: int
    runs: Array  # their numbers, in order
    hashes: Array  # in the order of their top bits
    places: Array  # of each hash
    buckets: Array  # where the hashes with each value of the top bits start
    runs_before: Array  # for each place, so many of the runs start before it
    sieve: Array  # It is set for the top bits of each hash, which are more than those of a bucket.

    def matches(self, hashes: Array) -> Iterator[tuple[Array, Array]]:
        """Yield the places of these hashes that are known, and the places of their equals, some at a time."""
        hits = np.flatnonzero(self.sieve.take(_tops(hashes, len(self.sieve))))
        buckets = _tops(hashes[hits], len(self.buckets) - 1)
        firsts, stops = self.buckets[buckets], self.buckets[buckets + 1]
        cuts = np.flatnonzero(np.diff((stops - firsts).cumsum() // _PAIRS_AT_A_TIME)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(hits)] if len(hits) else ()):
            owners, entries = _expanded(firsts[start:stop], stops[start:stop])
            is_same = self.hashes[entries] == hashes[own := hits[start:stop][owners]]
            if is_same.any():
                yield own[is_same] * self.step, self.places[entries[is_same]]


def _tops(hashes: Array, count: int) -> Array:
    """Return the top bits of each hash, as a number below a power of two."""
    return (hashes >> np.uint64(65 - count.bit_length())).view(np.int64)


class Benchmark:
    """The runs of so many words in some records. A record has one text or several."""

    def __init__(self, records: Sequence[Sequence[str]], length: int) -> None:
        words = list(map(_words, records))
        self.words, self.length = [word for own in words for word in own], length
        self._eights = _eights(b"".join(self.words) + _MARGIN)
        edges = np.append(0, np.fromiter(map(len, self.words), np.int64).cumsum())
        counts = np.array(list(map(len, words)), np.int64)
        self.too_short = int((counts < length).sum())
        firsts = counts.cumsum() - counts
        self.records, self.first_words = _expanded(firsts, firsts + (counts - length + 1).clip(0))
        self._starts = edges[self.first_words]
        self._sizes = edges[self.first_words + length] - self._starts
        self.longest, self._windows, most = int(self._sizes.max(initial=0)), [], 1 << 62
        for size, step in _WINDOWS:
            runs, most = np.flatnonzero((self._sizes >= size + step - 1) & (self._sizes < most)), size + step - 1
            self._windows += [self._indexed(runs, size, step)] if len(runs) else []

    def _indexed(self, runs: Array, size: int, step: int) -> _Windows:
        runs_before = np.append(0, np.bincount(self._starts[runs], minlength=len(self._eights)).cumsum()).astype(
            np.int32
        )
        places = np.flatnonzero(runs_before[1:] > np.append(np.zeros(step - 1, np.int32), runs_before[:-step]))
        hashes, count = _hashes(self._eights, places, size), 1 << len(places).bit_length()
        # The place goes along in the lower bits, since sorting is several times quicker than finding an order.
        keys = np.sort(_tops(hashes, count) << 32 | np.arange(len(places)))
        buckets = np.append(0, np.bincount(keys >> 32, minlength=count).cumsum()).astype(np.int32)
        sieve, order = np.zeros(max(8 * count, 1 << 18), np.bool_), keys & 0xFFFFFFFF
        sieve[_tops(hashes, len(sieve))] = True
        return _Windows(size, step, runs, hashes[order], places[order], buckets, runs_before, sieve)

    def found_in(self, letters: bytes, is_wanted: Array) -> tuple[Array, Array]:
        """Return the first place of each wanted record that the letters have, and the run that is there."""
        eights, found = _eights(letters + _MARGIN), [np.zeros((2, 0), np.int64)]
        for windows in self._windows:
            for here, there in windows.matches(_hashes(eights, slice(0, len(letters), windows.step), windows.size)):
                owners, at = _expanded(*(windows.runs_before[(there + 1 - back).clip(0)] for back in (windows.step, 0)))
                places = (here - there)[owners] + self._starts[runs := windows.runs[at]]
                fits = is_wanted[self.records[runs]] & (places >= 0) & (places + self._sizes[runs] <= len(letters))
                if len((equal := self._equal(eights, places[fits], runs[fits]))[0]):
                    found.append(self._firsts(*equal))
        places, runs = self._firsts(*np.concatenate(found, axis=1))
        return places, runs

    def _equal(self, eights: Array, places: Array, runs: Array) -> tuple[Array, Array]:
        """Compare from the end, since the start has matched already."""
        offset = 8
        while len(runs) and offset - 8 < (sizes := self._sizes[runs]).max():
            at, unused = (sizes - offset).clip(0), (8 - sizes).clip(0).astype(np.uint64) * np.uint64(8)
            is_same = (eights[places + at] ^ self._eights[self._starts[runs] + at]) << unused == 0
            places, runs, offset = places[is_same], runs[is_same], offset + 8
        return places, runs

    def _firsts(self, places: Array, runs: Array) -> Array:
        order = np.lexsort((runs, places))
        return np.stack([places, runs])[:, order[np.unique(self.records[runs[order]], return_index=True)[1]]]


class Match(NamedTuple):
    """A record's first run of words that a block of the dataset has."""

    record: int
    words: str
    origin: int
    split: str


class ScanTask(Task[list[Match]]):
    """Gives the matches of each table. A record is not looked for once it has been reported."""

    def __init__(self, benchmark: Benchmark, pipeline: Pipeline, records: int) -> None:
        self._benchmark, self.is_wanted, tokens = benchmark, np.ones(records, np.bool_), pipeline.decoder_inputs
        decoder, self._letters = pipeline.decoder, [b""] * pipeline.vocab_size
        for id_ in tokens.keys() - pipeline.special_ids:
            text = (
                decoder.decode_bytes([tokens[id_]])
                if decoder.after_spelling is None
                else decoder.spell(tokens[id_], False, False)
            )
            self._letters[id_] = text.translate(_LOWER, _NOT_LETTERS)
        self._formatter = IdFormatter(lambda id_, *_: self._letters[id_], pipeline.vocab_size)

    def overlapping(self, tables: Iterator[Table]) -> Iterator[Table]:
        """Have each part of a long document start with enough of the one before for any run across the joint."""
        has_letters, before = np.array(list(map(bool, self._letters))), b""
        for table in tables:
            if table.is_part:
                ids = np.frombuffer(before * table.resumes + table.rows().ids, np.uint32)
                before = ids[has_letters[ids]][-4 * self._benchmark.longest :].tobytes()
                table = table._replace(columns=Table.of(Rows.single(ids.tobytes())).columns)
            yield table

    def new_worker(self) -> Callable[[Table], list[Match]]:
        return self._scan

    def _scan(self, table: Table) -> list[Match]:
        benchmark, letters = self._benchmark, _letters(self._formatter.spell(table.rows(), b"", b"\n"))
        places, runs = benchmark.found_in(letters, self.is_wanted)
        rows = np.flatnonzero(np.frombuffer(letters, np.uint8) == 10).searchsorted(places) if len(runs) else runs
        words = (
            b" ".join(benchmark.words[first : first + benchmark.length]).decode()
            for first in benchmark.first_words[runs]
        )
        found = zip(
            benchmark.records[runs].tolist(), words, np.asarray(table.origin_runs()[0])[rows].tolist(), strict=True
        )
        return [Match(*match, table.split) for match in found]
