"""A check that texts which are said to be translations of one another could be that."""

from collections.abc import Callable

from tokcli.errors import stop

_MOST_RATIO = 10  # In UTF-8, one script can take five times the bytes of another.


def require_parallel(sizes: dict[str, int], say: Callable[[str], None] = stop) -> None:
    """`sizes` has the bytes of each text, by its name."""
    names = sorted(sizes, key=sizes.__getitem__)
    if names and sizes[names[-1]] > _MOST_RATIO * sizes[names[0]]:
        say(
            f"{names[-1]} is over {_MOST_RATIO} times as long as {names[0]}, so their tokens cannot be compared; "
            "give translations of the same text"
        )
