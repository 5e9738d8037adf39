"""Counting now and learning later: what counts were made with, and whether several belong together."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from tokcli.core.errors import InputError, flag, plural, stop
from tokcli.core.options import declared
from tokcli.corpus.slices import Slice
from tokcli.corpus.sources import Source, relative_names
from tokcli.jobs.train.counts import Counts
from tokcli.jobs.train.settings import TrainSettings
from tokcli.storage.output import atomic_output
from tokcli.training.counts_file import CountsHeader, counts_file, read_header, read_words
from tokcli.training.options import TrainingOptions


def write_counts(path: str, counts: Counts, settings: TrainSettings, corpus: Sequence[Source]) -> None:
    """`corpus` is what the slice was taken from."""
    counts.drop_rarest()
    slice_ = None if settings.slice is None else Slice.parse(settings.slice)
    outline = repr(list(zip(relative_names(corpus), (source.size for source in corpus), strict=True)))
    place = (hashlib.sha256(outline.encode(errors="surrogateescape")).hexdigest()[:16], *slice_) if slice_ else None
    header = CountsHeader(counts.pipeline, settings.chosen(), counts.amounts, place)
    with atomic_output(path) as write:
        for part in counts_file(header, counts.counter.table.packed(True)):
            write(part)


def with_saved_options(settings: TrainSettings, sources: Sequence[Source]) -> TrainSettings:
    """A flag that is not given is as it was for the first saved counts among the sources."""
    saved = next((source for source in sources if source.holds_counts()), None)
    if saved is None:
        return settings
    earlier = {name: value for name, value in read_header(saved).options.items() if name in declared(TrainingOptions)}
    settings = replace(settings, **earlier | settings.chosen())
    settings.require_valid()
    return settings


class SavedCounts:
    """Checks that the files of counts which are trained on together hold each part of the text once."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._slices: dict[tuple[str, int], dict[int, str]] = {}  # by corpus and N, the file that has each slice I
        self._names: dict[bytes, str] = {}  # by the hash of a file's words

    def admit(self, sources: Sequence[Source]) -> None:
        headers = list(map(read_header, sources))
        for source, header in zip(sources, headers, strict=True):
            if header.pipeline != headers[0].pipeline:
                raise InputError(
                    f"{source.name} and {sources[0].name} were counted with different pipelines; "
                    "count them again with the same flags"
                )
        self._counts.check_pipeline(sources[0], headers[0])
        for source, header in zip(sources, headers, strict=True):
            if header.slice:
                self._admit_slice(source.name, *header.slice)
            elif words := read_words(source):
                if earlier := self._names.get(digest := hashlib.sha256(words).digest()):
                    stop(
                        f"{earlier} and {source.name} hold the same counts; give one, and {flag('--weight')} to "
                        "repeat it"
                    )
                self._names[digest] = source.name

    def require_whole(self) -> None:
        for (_, of), names in self._slices.items():
            if len(names) < of:
                first = next(number for number in range(of) if number not in names)
                stop(f"the counts lack {plural(of - len(names), 'slice')}, such as {first}/{of}; add what is missing")

    def _admit_slice(self, name: str, corpus: str, number: int, of: int) -> None:
        for (other, among), names in self._slices.items():
            if other == corpus and among != of:
                stop(f"{min(names.values())} and {name} are of one corpus, cut in {among} and in {of}; give one set")
        names = self._slices.setdefault((corpus, of), {})
        if number in names:
            stop(f"the counts hold slice {number}/{of} more than once, in {names[number]} and {name}; give one")
        names[number] = name
