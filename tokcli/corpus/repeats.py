"""Finding a source that would be read twice, from what the listing knows. No file is opened."""

import os
from collections.abc import Sequence

from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import DATA_SUFFIXES, Source
from tokcli.corpus.splits import CODE_SUFFIXES, find_splits
from tokcli.errors import stop
from tokcli.storage.compression import SUFFIXES, without_compression

_PACKED = (*SUFFIXES, ".zip", ".tar", ".tgz")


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


def refuse_for_training(sources: Sequence[Source], place: str, options: ReadOptions, *, takes_glob: bool) -> None:
    """Stop if the files of one directory, pattern or archive are to be learned from, and hold splits or copies."""
    if options.for_training:
        if splits := find_splits(sources, options):
            splits.refuse(place, takes_glob=takes_glob)
        refuse_packed_copies(sources)


def refuse_packed_copies(sources: Sequence[Source]) -> None:
    """A source tree is let pass, since the tests of any program that reads archives keep such pairs."""
    if (pair := packed_copy(sources)) and 2 * sum(one.suffix in CODE_SUFFIXES for one in sources) <= len(sources):
        _stop_for(pair[0].name, pair[1].name, "its text would be learned twice")


def packed_copy(sources: Sequence[Source]) -> tuple[Source, Source] | None:
    """Find a file beside its compressed copy, or one that was unpacked beside its archive."""
    packed = [source for source in sources if source.name.endswith(_PACKED)]
    if not packed:
        return None
    by_name = {source.name: source for source in sources if source.size}
    for source in packed:
        inner = without_compression(source.name)
        if (other := by_name.setdefault(inner, source)).name != source.name:
            return other, source
    folders = {without_compression(one.name)[: -len(one.suffix)]: one for one in packed if one.is_archive}
    for directory, source in {os.path.dirname(one.name): one for one in sources}.items() if folders else ():
        while directory not in folders and directory != os.path.dirname(directory):
            directory = os.path.dirname(directory)
        if directory in folders:
            return source, folders[directory]
    return None


def _stop_for(first: str, second: str, harm: str) -> None:
    problem = f"{first} is read twice" if first == second else f"{second} seems to hold {first} again"
    stop(f"{problem}, so {harm}; name only one, or choose with --glob (--weight repeats a source)")
