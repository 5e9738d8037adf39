"""Counting now and learning later: what counts were made with, and whether several belong together."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from tokcli.corpus.slices import Slice
from tokcli.corpus.sources import Source, relative_names
from tokcli.errors import InputError, plural, warn
from tokcli.jobs.train.counts import Counts
from tokcli.storage.output import Write
from tokcli.training.counts.file import CountsHeader, counts_file, read_header
from tokcli.training.options import TrainingOptions


def write_counts(
    write: Write, counts: Counts, options: TrainingOptions, corpus: Sequence[Source], slice_: Slice | None
) -> None:
    """`corpus` is what the slice was taken from."""
    counts.drop_rarest()
    outline = repr(list(zip(relative_names(corpus), (source.size for source in corpus), strict=True)))
    place = (hashlib.sha256(outline.encode(errors="surrogateescape")).hexdigest()[:16], *slice_) if slice_ else None
    given = {name: value for name, value in asdict(options).items() if value != getattr(TrainingOptions(), name)}
    for part in counts_file(
        CountsHeader(counts.pipeline, given, counts.amounts, place), counts.counter.table.packed(True)
    ):
        write(part)


def with_saved_options(options: TrainingOptions, saved: Source) -> TrainingOptions:
    """A flag that is not given is as it was when counting."""
    earlier, unset = read_header(saved).options, TrainingOptions()
    names = [entry.name for entry in fields(options) if getattr(options, entry.name) == getattr(unset, entry.name)]
    values: dict[str, Any] = {name: earlier[name] for name in names if name in earlier}
    return replace(options, **values)


def check_together(saved: Sequence[Source], counts: Counts) -> None:
    """Check that saved counts belong together, before any of them is read whole."""
    headers = list(map(read_header, saved))
    for source, header in zip(saved, headers, strict=True):
        if header.pipeline != headers[0].pipeline:
            raise InputError(
                f"{source.name} and {saved[0].name} were counted with different pipelines; "
                "count them again with the same flags"
            )
    if saved:
        counts.check_pipeline(saved[0], headers[0])
    given = Counter(header.slice for header in headers if header.slice)
    for corpus, of in dict.fromkeys((corpus, of) for corpus, _, of in given):
        numbers = {number: times for (which, number, among), times in given.items() if (which, among) == (corpus, of)}
        if len(numbers) < of:
            first = next(number for number in range(of) if number not in numbers)
            warn(
                f"the counts lack {plural(of - len(numbers), 'slice')}, such as {first}/{of}; add them to use all text"
            )
        if repeated := [number for number, times in numbers.items() if times > 1]:
            warn(f"the counts hold slice {repeated[0]}/{of} more than once; leave out the copies")
