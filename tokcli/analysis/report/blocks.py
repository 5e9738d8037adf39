"""The parts that a report is laid out in. Their text is readable already, and is never markup."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokcli.pipeline.spec import Json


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
