"""How long jobs tell their caller how far they are."""

from collections.abc import Callable

# The stage ("counting", "merging", ...), how much of it is done, and how much there is if that is known.
Progress = Callable[[str, int, int | None], None]


def no_progress(stage: str, done: int, total: int | None) -> None:
    pass
