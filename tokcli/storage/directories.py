"""The files of a directory, in an order that does not depend on the file system."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase


def files_under(directory: str, globs: Sequence[str]) -> Iterator[str]:
    """Hidden files and directories are left out. Links are followed, but never round in a circle."""
    for parts in _walk(directory, (), {os.path.realpath(directory)}):
        if not globs or any(_matches(parts, glob) for glob in globs):
            yield os.path.join(directory, *parts)


def _walk(directory: str, parts: tuple[str, ...], ancestors: set[str]) -> Iterator[tuple[str, ...]]:
    for name in sorted(os.listdir(directory)):
        path = os.path.join(directory, name)
        if name.startswith("."):
            continue
        if not os.path.isdir(path):
            yield (*parts, name)
        elif (real := os.path.realpath(path)) not in ancestors:
            yield from _walk(path, (*parts, name), ancestors | {real})


def _matches(parts: tuple[str, ...], glob: str) -> bool:
    """A pattern with no slash is for a file's name, at any depth. Letter case is ignored."""
    patterns = glob.lower().split("/") if "/" in glob else ["**", glob.lower()]
    return _match_parts([part.lower() for part in parts], patterns)


def _match_parts(parts: list[str], patterns: list[str]) -> bool:
    if not patterns or not parts:
        return not patterns and not parts
    if patterns[0] == "**":
        return len(patterns) == 1 or any(_match_parts(parts[skip:], patterns[1:]) for skip in range(len(parts)))
    return fnmatchcase(parts[0], patterns[0]) and _match_parts(parts[1:], patterns[1:])
