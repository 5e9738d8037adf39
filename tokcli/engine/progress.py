"""How jobs tell their caller how far they are."""

from collections.abc import Callable, Sequence

from tokcli.corpus.sources import Source

# The stage ("counting", "merging", ...), how much of it is done, and how much there is if that is known.
Progress = Callable[[str, int, int | None], None]


def no_progress(stage: str, done: int, total: int | None) -> None:
    pass


def total_size(sources: Sequence[Source]) -> int | None:
    sizes = [source.size for source in sources if source.size is not None]
    return sum(sizes) if len(sizes) == len(sources) else None
