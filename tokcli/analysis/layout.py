"""The parts that a report is laid out in. Their text is readable already, and is never markup."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokcli.engine.pipeline.spec import Json
from tokcli.engine.text.byte_alphabet import readable


class Cell(NamedTuple):
    """One cell of a table in the report."""

    text: str
    tone: str = ""  # good, bad or dim


Text = str | Cell


@dataclass
class Heading:
    """The title of a section of the report."""

    text: str


@dataclass
class Note:
    """A paragraph of prose in the report."""

    text: str


@dataclass
class Facts:
    """A list of labels, each with its value."""

    rows: list[tuple[str, Text]]


@dataclass
class Table:
    """After the first column come groups of `group_size`, which a narrow terminal may put under one another."""

    header: Sequence[str]
    rows: Sequence[Sequence[Text]]
    groups: Sequence[str] = ()
    group_size: int = 1
    is_text: bool = False  # else the columns are figures, and are set flush right


@dataclass
class Bars:
    """Lists of counts, side by side where there is room."""

    panels: list[tuple[str, list[tuple[str, int]]]]


@dataclass
class Tokens:
    """A text that is shown divided into its tokens."""

    title: str
    segments: list[Json]


@dataclass
class Chart:
    """Only the page draws it; its figures are in a table too."""

    title: str
    x_label: str
    y_label: str
    series: dict[str, list[tuple[float, float]]]
    log_x: bool = True
    log_y: bool = False
    categories: Sequence[str] = ()  # in place of an x axis, whose values are then their numbers


Section = Heading | Note | Facts | Table | Bars | Tokens | Chart


def short_names(names: Sequence[str]) -> list[str]:
    """Return the least of each path's end that tells them apart."""
    paths = [_parts(name) for name in names]
    shown = []
    for number, parts in enumerate(paths):
        rivals = [other for other in paths if other != parts]
        size = next(
            (size for size in range(1, len(parts)) if all(other[-size:] != parts[-size:] for other in rivals)),
            len(parts),
        )
        repeats = paths[:number].count(parts)
        shown.append(readable("/".join(parts[-size:])) + f" ({repeats + 1})" * bool(repeats))
    return shown


def corpus_names(names: Sequence[str]) -> list[str]:
    """Return the paths without the directory that they share, so that each file can still be found."""
    paths = list(map(_parts, names))
    shared = min(len(os.path.commonprefix(paths)), *(len(parts) - 1 for parts in paths)) if paths else 0
    shown = [readable("/".join(parts[shared:])) for parts in paths]
    return [
        name + f" ({repeats + 1})" * bool(repeats)
        for at, name in enumerate(shown)
        for repeats in [shown[:at].count(name)]
    ]


def _parts(name: str) -> list[str]:
    parts = [part for part in name.split(os.sep) if part not in ("", ".")] or [name]
    if parts[-1] == "tokenizer.json" and len(parts) > 1:
        parts.pop()
    if len(parts) > 2 and parts[-2] == "snapshots" and parts[-3].startswith("models--"):  # in the Hub's cache
        return parts[-3].split("--")[1:]
    return [*parts[:-1], re.sub(r"(?<=.)\.(json|txt)\Z", "", parts[-1])]
