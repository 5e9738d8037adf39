"""Listing the files of a directory as Git would, in an order that does not depend on the file system."""

import contextlib
import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any, NamedTuple


class _IgnoreRules(NamedTuple):
    """The rules that hold in one directory: for each file of them, the path from its own directory to this one."""

    specs: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def at(cls, directory: str) -> "_IgnoreRules":
        """Read the rules of this directory, and of those above it in its repository."""
        path = os.path.realpath(directory)
        ancestors = [path]
        while not os.path.lexists(os.path.join(ancestors[-1], ".git")):
            if (parent := os.path.dirname(ancestors[-1])) == ancestors[-1]:
                return cls()._with(path, ".gitignore")
            ancestors.append(parent)
        root = ancestors.pop()
        rules = cls()._with(root, ".git/info/exclude")._with(root, ".gitignore")
        for child in reversed(ancestors):
            rules = rules.inside(child)
        return rules

    def inside(self, subdirectory: str) -> "_IgnoreRules":
        name = os.path.basename(subdirectory)
        moved = _IgnoreRules(tuple((f"{prefix}{name}/", spec) for prefix, spec in self.specs))
        return moved._with(subdirectory, ".gitignore")

    def ignores(self, name: str, *, is_directory: bool) -> bool:
        """The nearest file that says anything about a name decides."""
        verdicts = (spec.check_file(prefix + name + "/" * is_directory).include for prefix, spec in self.specs[::-1])
        return next((verdict for verdict in verdicts if verdict is not None), False)

    def _with(self, directory: str, name: str) -> "_IgnoreRules":
        path = os.path.join(directory, name)
        if not os.path.isfile(path):
            return self
        from pathspec import GitIgnoreSpec  # It takes over 10 ms to import.

        patterns: list[Any] = []
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as stream:
            for line in stream.read().split("\n"):
                # In pathspec `a/**` matches the directory `a/` itself, which would hide what a later line takes back.
                line = line.rstrip() + "/*" if line.rstrip().endswith("/**") else line
                with contextlib.suppress(ValueError):  # Git passes over a line that is not valid.
                    patterns += GitIgnoreSpec.from_lines([line]).patterns
        return _IgnoreRules((*self.specs, ("", GitIgnoreSpec(patterns))))


def walk(directory: str, globs: Sequence[str], *, honours_gitignore: bool) -> tuple[list[os.DirEntry[str]], list[str]]:
    """Return the files that match, and the hidden paths. Links are followed, but never round in a circle."""
    found, hidden = [], []

    def visit(directory: str, parts: tuple[str, ...], ancestors: set[str], rules: _IgnoreRules | None) -> None:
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

    visit(directory, (), {os.path.realpath(directory)}, _IgnoreRules.at(directory) if honours_gitignore else None)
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
