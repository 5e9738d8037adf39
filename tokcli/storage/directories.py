"""Listing the files of a directory, in an order that does not depend on the file system."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokcli.storage.gitignore import IgnoreRules


def walk(directory: str, globs: Sequence[str], *, honours_gitignore: bool) -> tuple[list[os.DirEntry[str]], list[str]]:
    """Return the files that match, and the hidden paths. Links are followed, but never round in a circle."""
    found, hidden = [], []

    def visit(directory: str, parts: tuple[str, ...], ancestors: set[str], rules: "IgnoreRules | None") -> None:
        for entry in sorted(os.scandir(directory), key=attrgetter("name")):
            if entry.name[0] == ".":
                hidden.append(entry.path)
            elif rules and rules.ignores(entry.name, is_directory=entry.is_dir()):
                continue
            elif not entry.is_dir():
                if not globs or matches_any((*parts, entry.name), globs):
                    found.append(entry)
            elif (real := os.path.realpath(entry.path)) not in ancestors:
                visit(entry.path, (*parts, entry.name), ancestors | {real}, rules and rules.inside(entry.path))

    rules = None
    if honours_gitignore:
        from tokcli.storage import gitignore

        rules = gitignore.IgnoreRules.at(directory)
    visit(directory, (), {os.path.realpath(directory)}, rules)
    return found, hidden


def matching_paths(pattern: str) -> list[str]:
    """Expand a pattern as a shell would, for a config file or a program, which have none."""
    import glob

    return sorted(glob.glob(pattern, recursive=True), key=lambda path: path.split(os.sep))


def is_expansion(paths: Sequence[str]) -> bool:
    """Tell whether a shell may have made these of one pattern: they are in order, and no path like them is missing."""
    import glob

    # In most locales, a shell's order ignores letter case and punctuation.
    if list(paths) not in (sorted(paths), sorted(paths, key=lambda path: "".join(filter(str.isalnum, path.lower())))):
        return False
    parts = [path.split(os.sep) for path in paths]
    if len(set(map(len, parts))) > 1:
        return False

    def wildcard(names: Sequence[str]) -> str:
        start = os.path.commonprefix(names)
        end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]
        return glob.escape(start) + "*" * (len(set(names)) > 1) + glob.escape(end)

    return set(glob.glob(os.sep.join(map(wildcard, zip(*parts, strict=True))))) == set(paths)


def matches_any(parts: Sequence[str], globs: Sequence[str]) -> bool:
    """A pattern with no slash is for a file's name, at any depth. Letter case is ignored."""
    lowered = [part.lower() for part in parts]
    return any(
        _match_parts(lowered, glob.lower().split("/") if "/" in glob else ["**", glob.lower()]) for glob in globs
    )


def _match_parts(parts: list[str], patterns: list[str]) -> bool:
    if not patterns or not parts:
        return not patterns and not parts
    if patterns[0] == "**":
        return len(patterns) == 1 or any(_match_parts(parts[skip:], patterns[1:]) for skip in range(len(parts)))
    return fnmatchcase(parts[0], patterns[0]) and _match_parts(parts[1:], patterns[1:])
