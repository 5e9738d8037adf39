"""What the names in a dataset's folder give away: the card, the metadata, stale files, splits and copies.

`ds/wiki.train.txt` and `ds/wiki.test.txt` are splits, since they part at a split's name. `train.py` and `test.py` are
code, and `Night train.txt` and `Test cricket.txt` are chance.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import orjson

from tokcli.core.errors import flag, stop
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.skipped import note_left_out
from tokcli.corpus.sources import DATA_SUFFIXES, Source
from tokcli.storage import files
from tokcli.storage.compression import SUFFIXES, without_compression

STATE, DATASET_DICT = "state.json", "dataset_dict.json"  # of `save_to_disk`

_METADATA = ("dataset_info.json", "dataset_infos.json", DATASET_DICT)
_CARD = rb"(?s)---\r?\n(?:.*?\n)?(?:dataset_info|configs|task_categories|size_categories):"
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_LONGEST_STATE = 1 << 24
_TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}

_NAMES = "training|train|testing|test|validation|valid|val|dev|evaluation|eval|holdout|heldout"
_SPLIT = rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:({_NAMES})(?:set|data)?)(?![a-z])"
_TEST_SUITES = ("tests", "testdata", "fixtures")
_CODE_AND_DOCS = (
    "py pyi pyx ipynb c h cc cpp hpp cu cs go rs java kt scala swift js jsx ts tsx rb php pl lua r jl m sh bat ps1 sql "
    "yaml yml toml ini cfg conf cmake css html md mdx rst tex log"
)
_CODE_SUFFIXES = frozenset(f".{name}" for name in _CODE_AND_DOCS.split())
_DESCRIPTION = r"(?i)(readme|licen[cs]e|copying|notice|citation|changelog)([-_][\w-]*)?(\.(md|txt|rst|cff|bib))?"
_TEXTS_BY_CHANCE = 10  # Among this many other texts for each, files may have a split's name by chance.

_PACKED = (*SUFFIXES, ".zip", ".tar", ".tgz")

# It tells whether a wildcard gave these files, and not the user's own choice of each.
_AreUnchosen = Callable[[Sequence[Source]], bool]


class _Mark(NamedTuple):
    """A split's name in a path."""

    prefix: str  # which the dataset's other splits share
    split: str
    glob: str  # which chooses this split


def data_among(
    sources: list[Source],
    place: str,
    options: ReadOptions,
    *,
    is_directory: bool = False,
    is_narrowed: bool = False,
    are_unchosen: _AreUnchosen = bool,
) -> list[Source]:
    """Return the data among the files of a directory or a pattern. Files that the user chose one by one all stay."""
    if options.records_as_text:
        return sources
    if (table := _table_around(sources)) and are_unchosen([one for one in sources if one.suffix == ".parquet"]):
        refuse_table(*table)
    if (stale := stale_files(sources, is_complete=is_directory and not is_narrowed)) and are_unchosen(sources):
        sources = _without(sources, stale)
    if (described := _descriptions(sources, options)) and are_unchosen(sources):
        sources = _without(sources, described)
    refuse_for_training(sources, place, options, takes_glob=is_directory, are_unchosen=are_unchosen)
    return sources


def _without(sources: list[Source], others: Sequence[Source]) -> list[Source]:
    names = dict.fromkeys(source.name for source in others)
    note_left_out([name for name in names if not (is_metadata(name) or name.endswith(STATE))])
    return [source for source in sources if source.name not in names] if names else sources


def refuse_for_training(
    sources: Sequence[Source], place: str, options: ReadOptions, *, takes_glob: bool, are_unchosen: _AreUnchosen = bool
) -> None:
    """Stop if the files of one directory, pattern or archive are to be learned from, and hold splits or copies."""
    if not options.for_training:
        return
    if (splits := _find_splits(sources, options)) and are_unchosen(marked := [source for source, _ in splits]):
        place = place or os.path.commonprefix([source.name for source in marked]) + "*"
        names = ", ".join(dict.fromkeys(mark.split for _, mark in splits))
        glob = next(mark.glob for _, mark in splits if _is_train(mark))
        remedy = f"choose one, as with {flag('--glob')} '{glob}'" if takes_glob else "name only the files of one"
        stop(f"{place} holds the splits {names}, and all would be trained on; {remedy}")
    _refuse_packed_copies(sources, are_unchosen)


def is_metadata(name: str) -> bool:
    return os.path.basename(name) in _METADATA


def is_description(name: str) -> bool:
    return is_metadata(name) or bool(re.fullmatch(_DESCRIPTION, os.path.basename(name)))


def is_state(content: bytes) -> bool:
    return bool(_listed(content, "_data_files"))


def is_card(name: str, head: bytes) -> bool:
    return os.path.basename(name) == "README.md" and bool(re.match(_CARD, head))


def may_be_data(source: Source, root: int, options: ReadOptions) -> bool:
    """Tell whether this file could be a dataset's. Its path counts from the index `root`."""
    if source.size == 0 or options.holds_records(source.suffix):
        return True
    return source.suffix not in _CODE_SUFFIXES and bool(re.search(_SPLIT, source.name[root:]))


def _descriptions(sources: Sequence[Source], options: ReadOptions) -> list[Source]:
    """Return what describes the data, if these are a dataset's files. Among other texts, a README is a text."""
    root = os.path.commonprefix([sources[0].name, sources[-1].name]).rfind("/") + 1  # A listing is in order.
    readmes = (one for one in sources if one.suffix == ".md" and one.name.endswith("README.md") and one.is_repeatable)
    has_card = any("/" not in source.name[root:] and is_card(source.name, source.head()) for source in readmes)
    if not (has_card or all(may_be_data(source, root, options) or is_description(source.name) for source in sources)):
        return []
    has_scripts = has_card and any(options.holds_records(source.suffix) for source in sources)
    found = [one for one in sources if is_description(one.name) or (has_scripts and one.suffix in _CODE_SUFFIXES)]
    return found if len(found) < len(sources) else []


def stale_files(
    sources: Sequence[Source], *, is_complete: bool = False, states: Mapping[str, bytes] | None = None
) -> list[Source]:
    """Return the files of `save_to_disk` folders that `load_from_disk` would not read, such as the caches of `map`.

    The sources are complete if they are all that their folders hold. An archive gives its `states` by their names.
    """

    @cache
    def listed(folder: str, file: str, key: str) -> set[str]:
        path = os.path.join(folder, file)
        content = files.read_start(path, _LONGEST_STATE) if states is None else states.get(path, b"")
        return {os.path.join(folder, name) for name in _listed(content, key)}

    arrows = {source.name for source in sources if source.suffix == ".arrow"}
    folders, current = {os.path.dirname(name) for name in arrows}, dict[str, set[str]]()
    for folder in folders:
        if not (names := listed(folder, STATE, "_data_files")):
            continue
        splits = listed(os.path.dirname(folder), DATASET_DICT, "splits") if len(folders) > 1 else set()
        if splits & folders and folder not in splits:
            current[folder] = set()
        elif names & arrows or is_complete:
            current[folder] = names
            if is_complete and (missing := names - arrows):
                stop(f"{min(missing)} is missing, and {STATE} lists it; copy or save the dataset again")
    if not current:
        return []
    return [source for source in sources if source.name not in current.get(os.path.dirname(source.name), [source.name])]


def _listed(content: bytes, key: str) -> list[str]:
    """Another program's file may have the same name. It lists nothing."""
    try:
        return [one if isinstance(one, str) else str(one["filename"]) for one in orjson.loads(content)[key]]
    except (ValueError, LookupError, TypeError):
        return []


def _table_around(sources: Sequence[Source]) -> tuple[str, str] | None:
    """Return the folder and the kind of a table whose log says which of these Parquet files, and rows, are current."""
    # A look at a URL is a request, so it is made only for files that are named as these tables name theirs.
    parquets = (
        one for one in sources if one.suffix == ".parquet" and (not one.is_remote or re.search(_UUID, one.name))
    )
    inner = {re.sub(r"(/[^/]*=[^/]*)+$", "", os.path.dirname(one.name)) for one in parquets}  # less the partitions
    for folder in sorted(inner | set(map(os.path.dirname, inner))):
        if folder.endswith(":"):  # This is all that is left of a URL above its bucket.
            continue
        for log, kind in _TABLE_LOGS.items():
            if files.is_directory(os.path.join(folder, log)):
                return folder or ".", kind
        metadata = os.path.join(folder, "metadata")
        if files.is_directory(metadata) and any(map(_is_iceberg_log, files.list_directory(metadata))):
            return folder or ".", "an Iceberg"
    return None


def table_of_member(path: str) -> str | None:
    """Return the kind of table whose log this member of an archive belongs to. Its path starts with a slash."""
    if "/metadata/" in path and _is_iceberg_log(os.path.basename(path)):
        return "an Iceberg"
    return next((kind for log, kind in _TABLE_LOGS.items() if f"/{log}/" in path), None)


def _is_iceberg_log(name: str) -> bool:
    return bool(re.fullmatch(r"v?[0-9]+(-[0-9a-f-]+)?(\.gz)?\.metadata\.json(\.gz)?", name))


def refuse_table(place: str, kind: str) -> None:
    stop(f"{place} holds {kind} table, whose files keep deleted and replaced rows; export it to plain Parquet first")


def _find_splits(sources: Sequence[Source], options: ReadOptions) -> list[tuple[Source, _Mark]]:
    """Return the files of the first dataset that has a training split and another."""
    paths = [source.name for source in sources]
    if len(paths) < 2 or "train" not in "".join(paths).lower():  # This is far quicker than a look at each name.
        return []
    root = os.path.commonprefix(paths).rfind("/") + 1
    if not any("train" in path[root:].lower() for path in paths):
        return []
    sources = [source for source in sources if not re.fullmatch(_DESCRIPTION, os.path.basename(source.name))]
    marks = [list(_marks(source, root, options)) for source in sources]
    is_code = [source.suffix in _CODE_SUFFIXES for source in sources]
    is_source_tree = any(code and not found for code, found in zip(is_code, marks, strict=True))
    groups: dict[str, dict[int, _Mark]] = {}  # For each prefix, these are the marks by their sources' indexes.
    for index, found in enumerate(marks):
        for mark in () if is_source_tree and is_code[index] else found:
            groups.setdefault(mark.prefix, {})[index] = mark
    datasets = [group for group in groups.values() if len({_is_train(mark) for mark in group.values()}) == 2]
    if not datasets:
        return []
    inside = {index for group in datasets for index in group}
    texts = [
        source.size or 0
        for index, source in enumerate(sources)
        if index not in inside and (source.suffix == ".json" or not options.holds_records(source.suffix))
    ]
    is_few = len(texts) > len(inside) * (1 if is_source_tree else _TEXTS_BY_CHANCE)
    if is_few and sum(texts) > sum(sources[index].size or 0 for index in inside):
        return []
    return [(sources[index], mark) for index, mark in datasets[0].items()]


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
    if source.suffix not in _CODE_SUFFIXES and (match := re.search(_SPLIT, name)):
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
    _refuse_packed_copies(sources)


def _refuse_packed_copies(sources: Sequence[Source], are_unchosen: _AreUnchosen = bool) -> None:
    """A source tree is let pass, since the tests of any program that reads archives keep such pairs."""
    pair = _packed_copy(sources)
    if pair and 2 * sum(one.suffix in _CODE_SUFFIXES for one in sources) <= len(sources) and are_unchosen(pair):
        _stop_for(pair[0].name, pair[1].name, "its text would be learned twice")


def _packed_copy(sources: Sequence[Source]) -> tuple[Source, Source] | None:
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
    problem = f"{first} is read twice" if first == second else f"by its name, {second} seems to hold {first} again"
    stop(f"{problem}, so {harm}; name only one, or choose with {flag('--glob')} ({flag('--weight')} repeats a source)")
