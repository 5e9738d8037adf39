"""From the paths that a user names to the sources that a job reads."""

from collections.abc import Sequence
from itertools import filterfalse

from tokcli.core.errors import InputError, UsageError, flag
from tokcli.corpus.dataset_folders import data_among
from tokcli.corpus.formats import require_pyarrow
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.skipped import Skipped, own_files
from tokcli.corpus.sources import (
    HEAD_SIZE,
    LFS_MARK,
    LFS_SIZES,
    STDIN,
    Source,
    is_ordinary,
    refuse_lfs_pointer,
    suffix_of,
)
from tokcli.storage import files
from tokcli.storage.archives import ARCHIVE_SUFFIXES
from tokcli.storage.directories import is_expansion
from tokcli.storage.input import InputFile, reporting
from tokcli.storage.urls import is_url, shown


def open_sources(
    paths: Sequence[str], globs: Sequence[str], options: ReadOptions, *, takes_counts: bool = False
) -> list[Source]:
    """List a corpus, and refuse what can be found wrong before any of it is read."""
    if options.gitignore and not any(map(files.is_directory, paths)):
        raise UsageError(f"{flag('--gitignore', True)} narrows a directory, and no input is one; name the directory")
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
        raise UsageError(f"{flag('--glob')} narrows a directory, and no input is one; name the directory too")
    sources, options = [], options or ReadOptions()
    urls = list(filter(is_url, paths))
    has_urls = len(urls) > 1
    for number, named in enumerate((files.store_of(urls[0]).each if has_urls else map)(_named_by, paths)):
        path, found = paths[number], []
        for one in named:
            if isinstance(one, str):
                skipped = Skipped(shown(one), options, takes_binary=takes_binary, takes_counts=takes_counts)
                found += _directory(one, number, globs, options, skipped)
            else:
                found.append(Source.of(one, number)._replace(globs=globs))
                if one.size in LFS_SIZES and one.path and not options.is_raw:
                    refuse_lfs_pointer(one.name, one.read(0, len(LFS_MARK)))
        is_directory = len(named) == 1 and isinstance(named[0], str)
        if is_directory or len(named) > 1:
            found = data_among(found, shown(path), options, is_directory=is_directory, is_narrowed=bool(globs))
        sources += found

    def are_expanded(some: Sequence[Source]) -> bool:
        """Paths that are named one by one are the user's choice, unless they are just what a wildcard gives."""
        named = [paths[number] for number in sorted({source.input for source in some})]
        return len(named) > 1 and is_expansion(named)

    return data_among(sources, "", options, are_unchosen=are_expanded) if len(paths) > 1 and not has_urls else sources


def _named_by(path: str) -> Sequence[InputFile | str]:
    return [InputFile.at(None)] if path == STDIN else files.store_of(path).named_by(path)


def has_members(path: str) -> bool:
    return shown(path).lower().endswith(ARCHIVE_SUFFIXES) or "*" in shown(path) or files.is_directory(path)


def check_formats(sources: Sequence[Source], options: ReadOptions) -> None:
    by_suffix = {source.suffix: source for source in sources}
    formats = {options.format_of(suffix): source for suffix, source in by_suffix.items()}
    if columnar := next((source for format_, source in formats.items() if format_.is_columnar), None):
        require_pyarrow(columnar.name)
    if not options.input_format and any(suffix in ARCHIVE_SUFFIXES for suffix in by_suffix):
        return  # the formats of an archive's members are not known yet
    plain = next((source for format_, source in formats.items() if not format_.holds_records), None)
    if options.field is not None and not options.target_field and not any(one.holds_records for one in formats):
        raise UsageError(
            f"{flag('--field')} needs records, and the input is read as plain text; add "
            f"{flag('--input-format', 'jsonl')}, csv or tsv"
        )
    if plain and (options.target_field or (options.other_fields and not plain.holds_counts())):
        options.refuse_fields(plain.name)
    if (options.separator or options.unit == "paragraph") and formats and not plain:
        raise UsageError(
            f"each record is a document already; leave out {flag('--separator')} and {flag('--unit')}, or read it as "
            "text"
        )
    if (options.header is not None or options.delimiter) and not any(one.is_table for one in formats):
        named = flag("--delimiter") if options.delimiter else flag("--header")
        raise UsageError(f"{named} is for CSV and TSV; leave it out, or add {flag('--input-format', 'csv')}")


def _directory(
    directory: str, number: int, globs: Sequence[str], options: ReadOptions, skipped: Skipped
) -> list[Source]:
    with reporting(directory):
        folder = files.store_of(directory).folder(directory, globs, honours_gitignore=options.gitignore)
        ours = own_files(folder, with_shards=not skipped.takes_binary)
    for path in filterfalse(ours.__contains__, folder.special):
        files.file_at(path)  # It refuses a broken link.
        skipped.add(path, "binary file")

    def needs_head(file: InputFile) -> bool:
        return file.size in LFS_SIZES or not skipped.expects_binary(suffix_of(file.name))

    sources = []
    for file, head in folder.with_heads(list(filterfalse(ours.__contains__, folder.files)), HEAD_SIZE, needs_head):
        source = Source.of(file, number)
        if (head and is_ordinary(head)) or file.size is None:
            sources.append(source)
        elif skipped.takes(source, head, source.head):
            is_incidental = source.is_archive and not skipped.takes_binary
            sources.append(source._replace(is_incidental=True) if is_incidental else source)
    skipped.report(len(sources))
    if not sources:
        raise InputError(skipped.nothing_left(globs, " and its .gitignore" * options.gitignore))
    if all(source.is_incidental for source in sources):
        return [source._replace(is_incidental=False) for source in sources]
    return sources
