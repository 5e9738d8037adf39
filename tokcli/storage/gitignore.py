"""The rules by which Git leaves files out of a source tree."""

import os
from typing import NamedTuple

from pathspec import GitIgnoreSpec


class IgnoreRules(NamedTuple):
    """The rules that hold in one directory: for each file of them, the path from its own directory to this one."""

    specs: tuple[tuple[str, GitIgnoreSpec], ...] = ()

    @classmethod
    def at(cls, directory: str) -> "IgnoreRules":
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

    def inside(self, subdirectory: str) -> "IgnoreRules":
        name = os.path.basename(subdirectory)
        moved = IgnoreRules(tuple((f"{prefix}{name}/", spec) for prefix, spec in self.specs))
        return moved._with(subdirectory, ".gitignore")

    def ignores(self, name: str, *, is_directory: bool) -> bool:
        """The nearest file that says anything about a name decides."""
        verdicts = (spec.check_file(prefix + name + "/" * is_directory).include for prefix, spec in self.specs[::-1])
        return next((verdict for verdict in verdicts if verdict is not None), False)

    def _with(self, directory: str, name: str) -> "IgnoreRules":
        path = os.path.join(directory, name)
        if not os.path.isfile(path):
            return self
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as stream:
            lines = list(filter(_is_pattern, stream.read().split("\n")))
        return IgnoreRules((*self.specs, ("", GitIgnoreSpec.from_lines(map(_for_children, lines)))))


def _is_pattern(line: str) -> bool:
    """Git passes over a line that is not valid, where pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _for_children(line: str) -> str:
    """In pathspec `a/**` matches the directory `a/` itself, which would hide what a later line takes back."""
    return line.rstrip() + "/*" if line.rstrip().endswith("/**") else line
