"""Telling from names alone that some files are a dataset's training split and its held-out ones.

`ds/wiki.train.txt` and `ds/wiki.test.txt` are, since they part at a split's name. `train.py` and `test.py` are code,
and `Night train.txt` and `Test cricket.txt` are chance.
"""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source
from tokcli.errors import stop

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
        remedy = f"choose one, as with --glob '{self.glob}'" if takes_glob else "name only the files of one"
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
