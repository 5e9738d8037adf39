"""Finding a source that would be read twice, from what the listing knows. No file is opened."""

import os
from collections.abc import Iterator, Sequence

from tokcli.corpus.sources import DATA_SUFFIXES, Source
from tokcli.errors import stop
from tokcli.storage.archives import ARCHIVE_SUFFIXES
from tokcli.storage.compression import SUFFIXES, without_compression


def refuse_repeats(sources: Sequence[Source]) -> None:
    """Stop where held-out documents would be in train too: one file under two names, or one name in two formats."""
    seen: dict[object, Source] = {}
    for source in sources:
        if not (source.file and source.size):
            continue
        name = without_compression(os.path.abspath(source.name))
        stem = name[: -len(source.suffix)] if source.suffix in DATA_SUFFIXES else name
        # Another field of a file, or other members of an archive, are other text.
        own = source.options and (source.options.field, source.options.template)
        part = (own if own and any(own) else None, tuple(source.globs) if source.is_archive else ())
        for key in ((source.file.identity, part), (stem, part)):
            if earlier := seen.get(key):
                _stop_for(earlier.name, source.name, "its held-out documents would be in train too")
                return
            seen[key] = source
    refuse_packed_copies(sources)


def refuse_packed_copies(sources: Sequence[Source]) -> None:
    """Stop at a file beside its compressed copy, or at an archive beside what was unpacked from it."""
    for first, second in _packed_copies(sources):
        _stop_for(first, second, "its text would be learned twice")
        return


def _packed_copies(sources: Sequence[Source]) -> Iterator[tuple[str, str]]:
    packed = [source for source in sources if source.suffix in ARCHIVE_SUFFIXES or source.name.endswith(SUFFIXES)]
    if not packed:
        return
    names = {source.name: source.name for source in sources if source.size}
    names |= {directory: directory + os.sep for directory in _directories(list(names))}
    for source in packed:
        inner = without_compression(source.name)
        inner = inner[: -len(source.suffix)] if source.is_archive else inner
        other = names.setdefault(inner, source.name)
        is_directory = other.endswith(os.sep)
        if other != source.name and (source.is_archive or not is_directory):
            yield other, source.name


def _directories(names: Sequence[str]) -> set[str]:
    found: set[str] = set()
    while parents := {name.rpartition(os.sep)[0] for name in names} - found:
        found |= parents
        names = list(parents)
    return found


def _stop_for(first: str, second: str, harm: str) -> None:
    problem = f"{first} is read twice" if first == second else f"{second} seems to be {first} again"
    stop(f"{problem}, so {harm}; name only one, or choose with --glob (--weight repeats a source)")
