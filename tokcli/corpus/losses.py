"""What a job left out or changed: how often, and where it first happened."""

from collections.abc import Callable
from typing import NamedTuple

from tokcli.core.errors import note, plural, quote, warn


class Location(NamedTuple):
    """A line or a row of an input. A block from the middle of a file learns its line only when it is shown."""

    name: str
    line: int
    noun: str = "line"
    lines_before: Callable[[], int] = int

    def __str__(self) -> str:
        return f"{self.name}: {self.noun} {self.lines_before() + self.line}"


class Loss(NamedTuple):
    """A kind of loss. Its message has {} for the count with the noun, as in "skipped {}" and "bad record"."""

    message: str
    noun: str
    remedy: str = ""
    second_noun: str = ""  # The remedy then has {} for a second figure, such as the rows that lost the tokens.
    is_figure: bool = False  # Nothing was lost that the user did not ask to leave out, so it is a note and no warning.

    @property
    def second(self) -> "Loss":
        """The second figure is counted under this key, which gives no warning of its own."""
        return Loss("", self.second_noun, self.message)


def quoted_name(name: str) -> str:
    """Quote a user's name for a loss's message, in which a bare brace would be taken for the count's place."""
    return quote(name).replace("{", "{{").replace("}", "}}")


DROPPED = Loss(
    "{} dropped, as in HF",
    "character",
    "the vocabulary has no token for them and no unknown token; use a tokenizer that covers this text",
)


class Losses:
    """Counts each kind of loss, and keeps the first place where it happened."""

    __slots__ = ("counts", "first")

    def __init__(self) -> None:
        self.counts: dict[Loss, int] = {}
        self.first: dict[Loss, Location | str] = {}

    def __bool__(self) -> bool:
        return bool(self.counts)

    def add(self, loss: Loss, count: int, place: Location | str | None, second_count: int = 0) -> None:
        if second_count:
            self.add(loss.second, second_count, None)
        if count:
            self.counts[loss] = self.counts.get(loss, 0) + count
            if place is not None:
                self.first.setdefault(loss, place)

    def update(self, later: "Losses") -> None:
        for loss, count in later.counts.items():
            self.add(loss, count, later.first.get(loss))

    def fix_places(self) -> None:
        """Work out the places' line numbers now, for a reader that cannot see the files."""
        self.first = {loss: str(place) for loss, place in self.first.items()}

    def message(self, loss: Loss) -> str:
        place = f", first at {self.first[loss]}" if loss in self.first else ""
        remedy = loss.remedy
        if loss.second_noun:
            remedy = remedy.format(plural(self.counts[loss.second], loss.second_noun))
        return loss.message.format(plural(self.counts[loss], loss.noun)) + place + (remedy and f"; {remedy}")

    def warn(self, *, but: tuple[Loss, ...] = (), prefix: str = "") -> None:
        for loss in sorted(self.counts.keys() - but):
            if loss.message:
                (note if loss.is_figure else warn)(prefix + self.message(loss))
