"""The members of a tar or zip archive are read as the files of a directory are."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

from tokcli.core.errors import InputError, stop
from tokcli.corpus import dataset_folders as folders
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.skipped import Skipped, note_left_out
from tokcli.corpus.sources import HEAD_SIZE, Source, is_ordinary, suffix_of
from tokcli.storage.archives import Member, is_tar, tar_members, zip_members
from tokcli.storage.compression import decompressed, peek
from tokcli.storage.directories import matches_any
from tokcli.storage.files import temporary_file
from tokcli.storage.local import reporting_failure

_MOST_NESTED = 4
_LONGEST_DESCRIPTION = 1 << 20
_FIRST_CHECK = 16 << 20  # Fewer bytes of a tar may not show what kind of tree it holds.
_NAMES_KEPT = 200_000


def members(archive: Source, head: bytes, chunks: Iterator[bytes], options: ReadOptions) -> Iterator[Source]:
    """Yield a source for each member, which has to be read before the next is asked for."""
    if archive.name.count("!/") >= _MOST_NESTED:
        raise InputError(f"{archive.name}: archives are nested more than {_MOST_NESTED} deep; unpack it first")
    contents = _Contents(archive, options)
    if is_tar(head):
        yield from contents.texts(contents.checked_as_they_come(tar_members(chunks, archive.name)))
        return
    with seekable(archive, head, chunks) as stream:
        yield from contents.texts(contents.checked_at_once(zip_members(stream, archive.name)))


class _Contents:
    """Chooses among the members of one archive, as the listing does among the files of a directory."""

    def __init__(self, archive: Source, options: ReadOptions) -> None:
        self._archive, self._options = archive, options
        self._skipped = Skipped(archive.name, options, takes_binary=options.takes_binary)
        self._states: dict[str, bytes] = {}

    def checked_at_once(self, listed: Iterable[Member]) -> list[Source]:
        sources = list(self._wanted(listed))
        stale = {source.name for source in self._check(sources)}
        return [source for source in sources if source.name not in stale]

    def checked_as_they_come(self, listed: Iterable[Member]) -> Iterator[Source]:
        """A tar has no index, so the names so far are checked each time that their bytes have doubled."""

        def check() -> None:
            if stale := [one.name for one in self._check(seen) if not folders.is_description(one.name)]:
                stop(f"{stale[0]} is no part of the dataset that {folders.STATE} lists; unpack the archive first")

        seen, size, due = list[Source](), 0, _FIRST_CHECK
        for source in self._wanted(listed):
            if len(seen) < _NAMES_KEPT:
                seen.append(Source(*source[:4]))  # Its content is let go.
            if (size := size + (source.size or 0)) >= due:
                check()
                due = 2 * size
            yield source
        check()

    def texts(self, sources: Iterable[Source]) -> Iterator[Source]:
        """A README or a licence waits until another text shows that this is no dataset."""
        archive, options, skipped = self._archive, self._options, self._skipped
        count, waiting, left_out, is_dataset = 0, list[Source](), list[str](), not options.records_as_text
        for source in sources:
            name = source.name
            start, content = peek(source.chunks(options.block_size), lambda start: len(start) >= HEAD_SIZE)
            if name.endswith(("/README.md", ".json")) and (folders.is_card(name, start) or folders.is_metadata(name)):
                left_out += [name] * (not folders.is_metadata(name))
            elif is_ordinary(head := start[:HEAD_SIZE]) or skipped.takes(source, head, partial(_unpacked, start, name)):
                if is_dataset and folders.is_description(name) and (source.size or 0) <= _LONGEST_DESCRIPTION:
                    waiting.append(source.with_content(iter(list(content))))
                    continue
                if is_dataset and not folders.may_be_data(source, len(archive.name), options):
                    yield from waiting
                    count, waiting, is_dataset = count + len(waiting), [], False
                count += 1
                yield source.with_content(content)
            else:
                skipped.refuse_losses()
        if count:
            left_out += [source.name for source in waiting]
        else:
            yield from waiting
        note_left_out(left_out)
        skipped.report(count or len(waiting))
        if not (count or waiting or archive.is_incidental):
            stop(skipped.nothing_left(archive.globs))

    def _wanted(self, listed: Iterable[Member]) -> Iterator[Source]:
        archive = self._archive
        for member in listed:
            parts, path = member.parts, "/" + "/".join(member.parts)
            name = f"{archive.name}!{path}"
            if kind := folders.table_of_member(path):
                folders.refuse_table(archive.name, kind)
            if "/." in path or "__MACOSX" in parts:
                continue
            source = Source(name, suffix_of(name), member.size, None, archive.input, member.chunks, is_incidental=True)
            is_state = name.endswith((f"/{folders.STATE}", f"/{folders.DATASET_DICT}"))
            if is_state and member.chunks and member.size <= _LONGEST_DESCRIPTION:
                content = self._states[name] = b"".join(member.chunks(HEAD_SIZE))
                if folders.is_state(content):
                    continue
                source = source.with_content(iter([content]))
            if archive.globs and not matches_any(parts, archive.globs):
                continue
            if member.chunks:
                yield source
            else:
                self._skipped.add(name, "link")

    def _check(self, sources: list[Source]) -> list[Source]:
        """Stop for splits and copies, and return the stale files."""
        folders.refuse_for_training(sources, self._archive.name, self._options, takes_glob=True)
        return folders.stale_files(sources, states=self._states)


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
