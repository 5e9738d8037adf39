"""What the names of the sources give away: one that is there twice, or a training split beside held-out ones.

`ds/wiki.train.txt` and `ds/wiki.test.txt` are splits, since they part at a split's name. `train.py` and `test.py` are
code, and `Night train.txt` and `Test cricket.txt` are chance.
"""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokcli.core.errors import flag, stop
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import DATA_SUFFIXES, Source
from tokcli.storage.compression import SUFFIXES, without_compression

_NAMES = "training|train|testing|test|validation|valid|val|dev|evaluation|eval|holdout|heldout"
_SPLIT = rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:({_NAMES})(?:set|data)?)(?![a-z])"
_TEST_SUITES = ("tests", "testdata", "fixtures")
_CODE_AND_DOCS = (
    "py pyi pyx ipynb c h cc cpp hpp cu cs go rs java kt scala swift js jsx ts tsx rb php pl lua r jl m sh bat ps1 sql "
    "yaml yml toml ini cfg conf cmake css html md mdx rst tex log"
)
CODE_SUFFIXES = frozenset(f".{name}" for name in _CODE_AND_DOCS.split())
DESCRIPTION = r"(?i)(readme|licen[cs]e|copying|notice|citation|changelog)([-_][\w-]*)?(\.(md|txt|rst|cff|bib))?"
_TEXTS_BY_CHANCE = 10  # Among this many other texts for each, files may have a split's name by chance.

_PACKED = (*SUFFIXES, ".zip", ".tar", ".tgz")


class _Mark(NamedTuple):
    """A split's name in a path."""

    prefix: str  # which the dataset's other splits share
    split: str
    glob: str  # which chooses this split


class Splits(NamedTuple):
    """The files of one dataset's splits."""

    sources: list[Source]
    names: list[str]
    glob: str  # which chooses the training split

    def refuse(self, place: str, *, takes_glob: bool) -> None:
        remedy = f"choose one, as with {flag('--glob')} '{self.glob}'" if takes_glob else "name only the files of one"
        stop(f"{place} holds the splits {', '.join(self.names)}, and all would be trained on; {remedy}")


def names_a_split(path: str) -> bool:
    return bool(re.search(_SPLIT, path))


def find_splits(sources: Sequence[Source], options: ReadOptions) -> Splits | None:
    paths = [source.name for source in sources]
    if len(paths) < 2 or "train" not in "".join(paths).lower():  # This is far quicker than a look at each name.
        return None
    root = os.path.commonprefix(paths).rfind("/") + 1
    if not any("train" in path[root:].lower() for path in paths):
        return None
    sources = [source for source in sources if not re.fullmatch(DESCRIPTION, os.path.basename(source.name))]
    marks = [list(_marks(source, root, options)) for source in sources]
    is_code = [source.suffix in CODE_SUFFIXES for source in sources]
    is_source_tree = any(code and not found for code, found in zip(is_code, marks, strict=True))
    groups: dict[str, dict[int, _Mark]] = {}  # For each prefix, these are the marks by their sources' indexes.
    for index, found in enumerate(marks):
        for mark in () if is_source_tree and is_code[index] else found:
            groups.setdefault(mark.prefix, {})[index] = mark
    datasets = [group for group in groups.values() if len({_is_train(mark) for mark in group.values()}) == 2]
    if not datasets:
        return None
    inside = {index for group in datasets for index in group}
    texts = [
        source.size or 0
        for index, source in enumerate(sources)
        if index not in inside and (source.suffix == ".json" or not options.holds_records(source.suffix))
    ]
    is_few = len(texts) > len(inside) * (1 if is_source_tree else _TEXTS_BY_CHANCE)
    if is_few and sum(texts) > sum(sources[index].size or 0 for index in inside):
        return None
    group = datasets[0]
    names = list(dict.fromkeys(mark.split for mark in group.values()))
    return Splits([sources[index] for index in group], names, next(filter(_is_train, group.values())).glob)


def _is_train(mark: _Mark) -> bool:
    return mark.split.startswith("train")


def _marks(source: Source, root: int, options: ReadOptions) -> Iterator[_Mark]:
    *directories, name = source.name[root:].split("/")
    prefix = ""
    for directory in directories:
        if directory in _TEST_SUITES:
            return
        if match := re.search(_SPLIT, directory):
            yield _Mark(prefix + directory[: match.start()], match[1].lower(), f"**/{directory}/**")
        prefix += directory + "/"
    if source.suffix not in CODE_SUFFIXES and (match := re.search(_SPLIT, name)):
        # A file of records is a dataset whatever else it is called.
        start = "" if options.holds_records(source.suffix) else name[: match.start()]
        yield _Mark(prefix + start, match[1].lower(), f"{'*' * bool(match.start())}{match[1]}*")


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
    stop(f"{problem}, so {harm}; name only one, or choose with {flag('--glob')} ({flag('--weight')} repeats a source)")
