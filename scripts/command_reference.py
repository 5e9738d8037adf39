"""Write docs/commands.md from the commands' own declarations. With --check, fail if it is out of date."""

import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from tokcli.cli.command import description, placeholder
from tokcli.cli.main import COMMANDS, command_named

PAGE = Path(__file__).resolve().parent.parent / "docs" / "commands.md"


def lines() -> Iterator[str]:
    yield "# Commands\n\n`make format` writes this page from the code. `tokcli COMMAND --help` says the same."
    yield "`python -m tokcli` runs the same program, and `tokcli --install-completion` sets up your shell."
    for name in COMMANDS:
        command = command_named(name)
        yield from (f"\n## {name}\n", f"{command.__doc__}\n", "```sh", *command.examples, "```")
        for group, options in groupby(command.documented().values(), key=lambda option: option.group):
            yield f"\n| {group or 'General'} | |\n|---|---|"
            for option in options:
                spelling = f"{', '.join(option.flags)} {placeholder(option)}".strip()
                yield (
                    "| "
                    + " | ".join(cell.replace("|", r"\|") for cell in (f"`{spelling}`", description(option)))
                    + " |"
                )


if __name__ == "__main__":
    text = "\n".join(lines()) + "\n"
    if "--check" not in sys.argv:
        PAGE.write_text(text, encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != text:
        sys.exit("docs/commands.md is out of date; run make format")
