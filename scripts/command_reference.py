"""Write docs/commands.md from the commands' own declarations. With --check, fail if it is out of date."""

import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from tokcli.cli.command import description, placeholder
from tokcli.cli.main import COMMANDS, command_named

PAGE = Path(__file__).resolve().parent.parent / "docs" / "commands.md"


def entries(name: str) -> dict[str, str | None]:
    """Return the line of each of a command's flags, with its heading."""
    lines = {}
    for option in command_named(name).documented().values():
        spelling = f"{', '.join(option.flags)} {placeholder(option)}".strip()
        lines[f"- `{spelling}`: {description(option)}"] = option.group
    return lines


def lines() -> Iterator[str]:
    yield (
        "# Commands\n\n`make format` writes this page from the code. `tokcli COMMAND --help` says the same, with "
        "examples."
    )
    yield "`python -m tokcli` runs the same program, and `tokcli --install-completion` sets up your shell."
    pages = {name: entries(name) for name in COMMANDS}
    takers = {line: [name for name in pages if line in pages[name]] for page in pages.values() for line in page}
    for name, page in pages.items():
        yield f"\n## {name}\n\n{command_named(name).__doc__}"
        for group, own in groupby((line for line in page if len(takers[line]) == 1), key=page.__getitem__):
            yield from (f"\n### {group}\n" if group else "", *own)
    shared = sorted(
        (line for line in takers if len(takers[line]) > 1), key=lambda line: (-len(takers[line]), takers[line])
    )
    yield "\n## Shared flags"
    for names, same in groupby(shared, key=takers.__getitem__):
        yield from (f"\n### {', '.join(names)}\n", *same)


if __name__ == "__main__":
    text = "\n".join(lines()) + "\n"
    if "--check" not in sys.argv:
        PAGE.write_text(text, encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != text:
        sys.exit("docs/commands.md is out of date; run make format")
