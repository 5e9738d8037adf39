"""The languages of parity BPE. Each is named by its side of the parallel text, and has any number of inputs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokcli.corpus.listing import open_sources
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source
from tokcli.errors import InputError, UsageError
from tokcli.jobs.inputs import by_path, holders, tables_in
from tokcli.jobs.settings import ByPath, Inputs, path_of
from tokcli.jobs.train.counts import Counts
from tokcli.storage.urls import shown

if TYPE_CHECKING:
    from tokcli.jobs.train.record import TrainingRecord


def parallel_texts(parity: ByPath) -> dict[str, str]:
    """Return the parallel text for each path that --parity names."""
    return by_path("parity", parity, path_of)


def languages_of(parity: ByPath, inputs: Inputs, sources: Sequence[Source]) -> list[str | None]:
    """Return the language of each source, or None for all of them if there is no --parity."""
    texts = parallel_texts(parity)
    names = [shown(path_of(table)) for table in tables_in(inputs)]
    found = [holder and texts[holder] for holder in holders("--parity", texts, names, sources)]
    if texts and None in found:
        name = sources[found.index(None)].name
        raise UsageError(f"{name} belongs to no language; add --parity {name}=DEV, with its side of the parallel text")
    return found


def count_parallel_text(counts: Counts, language: str, record: "TrainingRecord | None") -> None:
    """Read a language's side with the default input flags, since those of the corpus are for other files."""
    sources = open_sources([language], [], ReadOptions())
    inputs = record and record.watch(sources)
    with counts.of_language(language):
        weighted = [(source, 1) for source in (inputs.sources if inputs else sources)]
        counts.warn_of_losses(counts.add_weighted(weighted, ReadOptions()))
        if not len(counts.counter.table):
            raise InputError(f"{shown(language)} has no text; give this language's side of a parallel text")
    if record and inputs:
        record.add_files(sources, inputs.entries(), ReadOptions(), [{"parallel": True}] * len(sources))
