"""What stands beside the data in a dataset's folder, and is no part of it: the card, the metadata and stale files."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache

import orjson

from tokcli.core.errors import stop
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source
from tokcli.corpus.splits import CODE_SUFFIXES, DESCRIPTION, names_a_split
from tokcli.storage import files

STATE, DATASET_DICT = "state.json", "dataset_dict.json"  # of `save_to_disk`

_METADATA = ("dataset_info.json", "dataset_infos.json", DATASET_DICT)
_CARD = rb"(?s)---\r?\n(?:.*?\n)?(?:dataset_info|configs|task_categories|size_categories):"
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_LONGEST_STATE = 1 << 24
_TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}


def is_metadata(name: str) -> bool:
    return os.path.basename(name) in _METADATA


def is_description(name: str) -> bool:
    return is_metadata(name) or bool(re.fullmatch(DESCRIPTION, os.path.basename(name)))


def is_state(content: bytes) -> bool:
    return bool(_listed(content, "_data_files"))


def is_card(name: str, head: bytes) -> bool:
    return os.path.basename(name) == "README.md" and bool(re.match(_CARD, head))


def may_be_data(source: Source, root: int, options: ReadOptions) -> bool:
    """Tell whether this file could be a dataset's. Its path counts from the index `root`."""
    if source.size == 0 or options.holds_records(source.suffix):
        return True
    return source.suffix not in CODE_SUFFIXES and names_a_split(source.name[root:])


def descriptions(sources: Sequence[Source], options: ReadOptions) -> list[Source]:
    """Return what describes the data, if these are a dataset's files. Among other texts, a README is a text."""
    root = os.path.commonprefix([sources[0].name, sources[-1].name]).rfind("/") + 1  # A listing is in order.
    readmes = (one for one in sources if one.suffix == ".md" and one.name.endswith("README.md") and one.is_repeatable)
    has_card = any("/" not in source.name[root:] and is_card(source.name, source.head()) for source in readmes)
    if not (has_card or all(may_be_data(source, root, options) or is_description(source.name) for source in sources)):
        return []
    has_scripts = has_card and any(options.holds_records(source.suffix) for source in sources)
    found = [one for one in sources if is_description(one.name) or (has_scripts and one.suffix in CODE_SUFFIXES)]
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


def table_around(sources: Sequence[Source]) -> tuple[str, str] | None:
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
