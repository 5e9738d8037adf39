"""From the paths that a user names to the sources that a job reads."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import not_

from tokcli.corpus.options import RECORD_FORMATS, ReadOptions
from tokcli.corpus.own_files import own_files
from tokcli.corpus.sources import (
    COLUMNAR_SUFFIXES,
    COUNTS_MARK,
    HEAD_SIZE,
    LFS_MARK,
    STDIN,
    Source,
    is_binary,
    is_ordinary,
    suffix_of,
)
from tokcli.errors import InputError, UsageError, plural, warn
from tokcli.storage import files
from tokcli.storage.archives import ARCHIVE_SUFFIXES, ZIP_MARKS, is_tar
from tokcli.storage.background import in_advance
from tokcli.storage.compression import is_compressed
from tokcli.storage.directories import files_under, matching_paths
from tokcli.storage.input import InputFile, look_at_files, reporting
from tokcli.storage.urls import is_pattern, is_url, shown

_NAMES_SHOWN = 20
_REQUESTS_AT_ONCE = 32
# These stand beside the data in a dataset from the Hub, or from `save_to_disk`.
DESCRIPTIONS = ("README.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_CARD = rb"(?s)---\r?\n(?:.*?\n)?(?:dataset_info|configs|task_categories|size_categories):"
_SPLIT = r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])"


def open_sources(
    paths: Sequence[str], globs: Sequence[str], options: ReadOptions, *, takes_counts: bool = False
) -> list[Source]:
    """List a corpus, and refuse what can be found wrong before any of it is read."""
    if options.gitignore and not any(map(files.is_directory, paths)):
        raise UsageError("--gitignore narrows a directory, and no input is one; name the directory")
    sources = open_paths(paths, globs, options, takes_binary=options.takes_binary, takes_counts=takes_counts)
    check_formats(sources, options)
    return sources


def open_paths(
    paths: Sequence[str],
    globs: Sequence[str] = (),
    options: ReadOptions | None = None,
    *,
    takes_binary: bool = False,
    takes_counts: bool = False,
) -> list[Source]:
    if globs and not any(map(has_members, paths)):
        raise UsageError("--glob narrows a directory, and no input is one; name the directory too")
    sources, options = [], options or ReadOptions()
    has_urls = sum(map(is_url, paths)) > 1
    for number, named in enumerate(
        in_advance(_named_by, paths, _REQUESTS_AT_ONCE) if has_urls else map(_named_by, paths)
    ):
        for one in named:
            if isinstance(one, str):
                sources += _directory(one, number, globs, options, takes_binary, takes_counts)
            else:
                sources.append(Source.of(one, number)._replace(globs=globs))
    return sources


def _named_by(path: str) -> Sequence[InputFile | str]:
    """Return the files that a path, a URL or a pattern stands for. A directory comes as its path."""
    if is_url(path):
        from tokcli.storage.remote.input import named_by

        return named_by(path)
    if path == STDIN:
        return [InputFile.at(None)]
    paths = matching_paths(path) if is_pattern(path) and not files.exists(path) else [path]
    if not paths and "*" in path:
        raise InputError(f"{path}: nothing matches this pattern; check the path")
    # A pattern that ends with ** matches the directories as well as their files.
    paths = list(filter(files.is_file, paths)) if path.endswith("**") else paths or [path]
    return [one if files.is_directory(one) else InputFile.at(one) for one in paths]


def has_members(path: str) -> bool:
    return shown(path).lower().endswith(ARCHIVE_SUFFIXES) or "*" in shown(path) or files.is_directory(path)


def check_formats(sources: Sequence[Source], options: ReadOptions) -> None:
    by_suffix = {source.suffix: source for source in sources}
    formats = {options.format_of(suffix): source for suffix, source in by_suffix.items()}
    if columnar := next((name for name in formats if name in COLUMNAR_SUFFIXES.values()), None):
        from tokcli.corpus.readers.arrow import require_pyarrow

        require_pyarrow(formats[columnar].name)
    if not options.input_format and any(suffix in ARCHIVE_SUFFIXES for suffix in by_suffix):
        return  # the formats of an archive's members are not known yet
    if options.field is not None and not options.target_field and not formats.keys() & set(RECORD_FORMATS):
        raise UsageError(
            "--field needs records, and the input is read as plain text; add --input-format jsonl, csv or tsv"
        )
    if options.target_field and (plain := formats.get("text") or formats.get("raw")):
        raise pair_needs_records(plain.name)
    if options.other_fields and (plain := formats.get("text") or formats.get("raw")) and not plain.holds_counts():
        raise fields_need_records(plain.name, options)
    if (options.separator or options.unit == "paragraph") and formats and formats.keys() <= set(RECORD_FORMATS):
        raise UsageError("each record is a document already; leave out --separator and --unit, or read it as text")
    if (options.header is not None or options.delimiter) and not formats.keys() & {"csv", "tsv"}:
        flag = "--delimiter" if options.delimiter else "--header"
        raise UsageError(f"{flag} is for CSV and TSV; leave it out, or add --input-format csv")


def pair_needs_records(name: str) -> UsageError:
    return UsageError(f"a pair of fields needs records, and {name} is plain text; give its input format")


def fields_need_records(name: str, options: ReadOptions) -> UsageError:
    flag = "--keep" if options.keep else "--template"
    return UsageError(f"{flag} needs records, and {name} is read as plain text; add --input-format jsonl, csv or tsv")


def _directory(
    directory: str, number: int, globs: Sequence[str], options: ReadOptions, takes_binary: bool, takes_counts: bool
) -> list[Source]:
    sources, skipped = [], Skipped()
    look = _remote_files if is_url(directory) else _local_files
    for file, head in look(directory, globs, options, takes_binary, skipped):
        source = Source.of(file, number)
        if (head and is_ordinary(head)) or takes_binary or source.suffix in COLUMNAR_SUFFIXES or file.size is None:
            sources.append(source)
        else:
            head = source.head() if head is None or is_compressed(head) else head
            if (takes_counts and head.startswith(COUNTS_MARK)) or skipped.takes(source.name, head):
                sources.append(source)
    skipped.warn()
    if not sources:
        remedy = " that match; check --glob" if globs else "; check the path"
        remedy += " and its .gitignore" * options.gitignore
        raise InputError(f"{directory} holds no text files{remedy}")
    return sources if options.records_as_text else _without_descriptions(directory, sources)


def _local_files(
    directory: str, globs: Sequence[str], options: ReadOptions, takes_binary: bool, skipped: "Skipped"
) -> Iterable[tuple[InputFile, bytes | None]]:
    with reporting(directory):
        found = files_under(directory, globs, honours_gitignore=options.gitignore)
        is_regular = {entry.path: entry.is_file() for entry in found}
        ours = own_files(is_regular, with_shards=not takes_binary)
    for path in ours:
        is_regular.pop(path, None)
    for path in compress(is_regular, map(not_, is_regular.values())):
        InputFile.at(path)  # It refuses a broken link.
        skipped.add(path, "binary file")
    return look_at_files(list(compress(is_regular, is_regular.values())), HEAD_SIZE)


def _remote_files(
    directory: str, globs: Sequence[str], options: ReadOptions, takes_binary: bool, skipped: "Skipped"
) -> Iterable[tuple[InputFile, bytes | None]]:
    from tokcli.storage.remote import input as remote

    def with_head(file: InputFile) -> tuple[InputFile, bytes | None]:
        return file, None if takes_binary or suffix_of(file.name) in COLUMNAR_SUFFIXES else file.read(0, HEAD_SIZE)

    if options.gitignore:
        raise UsageError(f"--gitignore is for a directory on a disk, and {directory} is not one; use --glob")
    found, hidden = remote.files_under(directory, globs)
    ours = own_files((file.path or "" for file in found), with_shards=not takes_binary, hidden=hidden)
    return in_advance(with_head, (file for file in found if file.path not in ours), _REQUESTS_AT_ONCE)


class Skipped:
    """The files of a directory or an archive that are not read."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = {}
        self._counts: dict[str, int] = {}

    def takes(self, name: str, head: bytes) -> bool:
        """Tell whether a file with these first bytes is read, and note it if it is not."""
        if head.startswith(LFS_MARK):
            self.add(name, "Git LFS pointer")
            return False
        # Many kinds of file are zip archives inside, so here the name has to agree.
        if is_binary(head) and not (
            name.lower().endswith(ARCHIVE_SUFFIXES) and (is_tar(head) or head[:4] in ZIP_MARKS)
        ):
            self.add(name, "binary file")
            return False
        return True

    def add(self, name: str, noun: str) -> None:
        self._counts[noun] = self._counts.get(noun, 0) + 1
        if self._counts[noun] <= _NAMES_SHOWN:
            self._names.setdefault(noun, []).append(name)

    def warn(self) -> None:
        for noun, count in self._counts.items():
            more = f" and {count - _NAMES_SHOWN:,} more" * (count > _NAMES_SHOWN)
            remedy = "; run git lfs pull" * noun.startswith("Git LFS")
            warn(f"skipped {plural(count, noun)}: {', '.join(self._names[noun])}{more}{remedy}")


def is_dataset_card(name: str, head: bytes) -> bool:
    return os.path.basename(name) == DESCRIPTIONS[0] and bool(re.match(_CARD, head))


def _without_descriptions(directory: str, sources: list[Source]) -> list[Source]:
    """In a dataset's folder, the card and the metadata describe the data and are no part of it."""
    described = [source for source in sources if source.name.endswith(DESCRIPTIONS)]
    described = [source for source in described if os.path.basename(source.name) in DESCRIPTIONS]
    if len(described) >= _NAMES_SHOWN:
        return sources
    data = [source for source in sources if source not in described] if described else sources
    format_of = ReadOptions().format_of
    is_dataset = all(format_of(source.suffix) in RECORD_FORMATS for source in data)
    if not data or not (is_dataset or any(is_dataset_card(source.name, source.head()) for source in described)):
        return sources
    # The metadata of Arrow files is always there and holds no text, so only a card is worth a warning.
    has_arrow = any(source.suffix == ".arrow" for source in data)
    cards = [source for source in described if source.name.endswith(DESCRIPTIONS[0])]
    left_out = described if has_arrow else [source for source in described if not source.name.endswith("state.json")]
    if named := cards if has_arrow else left_out:
        names = ", ".join(source.name for source in named)
        warn(f"left out {names}, as a description of the dataset; name it by itself to have it read")
    warn_of_splits(directory, [source.name[len(shown(directory)) :] for source in data])
    return [source for source in sources if source not in left_out]


def warn_of_splits(directory: str, names: Sequence[str]) -> None:
    splits = dict.fromkeys(match[1] for name in names if (match := re.search(_SPLIT, name.lower())))
    if "train" in splits and len(splits) > 1:
        warn(
            f"{directory} holds the splits {', '.join(splits)}, and all are read as one; "
            "name the files of one split, or choose them with --glob"
        )
