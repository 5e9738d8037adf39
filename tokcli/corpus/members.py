"""The members of a tar or zip archive are read as the files of a directory are."""

import contextlib
import os
from collections.abc import Iterator
from typing import IO

from tokcli.corpus.listing import DESCRIPTIONS, Skipped, is_dataset_card, warn_of_splits
from tokcli.corpus.options import RECORD_FORMATS, ReadOptions
from tokcli.corpus.sources import COLUMNAR_SUFFIXES, HEAD_SIZE, Source, suffix_of
from tokcli.errors import InputError, warn
from tokcli.storage.archives import Member, is_tar, tar_members, zip_members
from tokcli.storage.chunks import peek
from tokcli.storage.compression import decompressed
from tokcli.storage.directories import matches_any
from tokcli.storage.files import temporary_file
from tokcli.storage.output import reporting_failure

_MOST_NESTED = 4


def members(archive: Source, head: bytes, chunks: Iterator[bytes], options: ReadOptions) -> Iterator[Source]:
    """Yield a source for each member, which has to be read before the next is asked for."""
    if archive.name.count("!/") >= _MOST_NESTED:
        raise InputError(f"{archive.name}: archives are nested more than {_MOST_NESTED} deep; unpack it first")
    skipped, records, count = Skipped(), list[str](), 0
    for member in _listed(archive, head, chunks):
        parts, name = member.parts, f"{archive.name}!/{'/'.join(member.parts)}"
        is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in parts)
        if is_hidden or (archive.globs and not matches_any(parts, archive.globs)):
            continue
        if member.chunks is None:
            skipped.add(name, "link")
            continue
        start, content = peek(member.chunks(options.block_size), lambda start: len(start) >= HEAD_SIZE)
        suffix = suffix_of(name)
        if os.path.basename(name) in DESCRIPTIONS[1:-1] or is_dataset_card(name, start):
            warn(f"left out {name}, as a description of the dataset; unpack it to have it read")
        elif options.takes_binary or suffix in COLUMNAR_SUFFIXES or skipped.takes(name, _unpacked(start, name)):
            count += 1
            records += [name[len(archive.name) :]] * (options.format_of(suffix) in RECORD_FORMATS and count < 10_000)
            yield Source(name, suffix, member.size, None, archive.input, lambda size, rest=content: rest)  # type: ignore[misc]
    skipped.warn()
    if len(records) == count:
        warn_of_splits(archive.name, records)
    if not count:
        warn(f"{archive.name} holds no text files" + (" that match; check --glob" if archive.globs else ""))


def _listed(archive: Source, head: bytes, chunks: Iterator[bytes]) -> Iterator[Member]:
    if is_tar(head):
        yield from tar_members(chunks, archive.name)
        return
    with seekable(archive, head, chunks) as stream:
        yield from zip_members(stream, archive.name)


def _unpacked(start: bytes, name: str) -> bytes:
    """Return the first bytes of a member's text, or nothing if this much of it does not show them."""
    try:
        return next(decompressed(iter([start]), name, HEAD_SIZE), b"")[:HEAD_SIZE]
    except InputError:
        return b""


@contextlib.contextmanager
def seekable(source: Source, head: bytes, chunks: Iterator[bytes]) -> Iterator[IO[bytes]]:
    """Open a source whose index is at its end. A pipe or a compressed file goes through a temporary copy."""
    if source.file and source.is_repeatable and source.file.read(0, 4) == head[:4]:
        for _ in chunks if source.checksum else ():
            pass
        with source.file.opened() as stream:
            yield stream
        return
    place = f"a temporary copy of {source.name}"
    with reporting_failure(place):
        copy = temporary_file()
    with copy:
        with reporting_failure(place):
            copy.writelines(chunks)
            copy.seek(0)
        yield copy
