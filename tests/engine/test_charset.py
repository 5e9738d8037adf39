"""Sets of code points, against Python's own sets."""

import random

from tokcli.engine.text.unicode import CODE_POINTS, CharSet

POINTS = [*map(chr, range(24)), *map(chr, range(CODE_POINTS - 4, CODE_POINTS))]


def test_operations_give_the_members_and_the_edges_of_plain_sets():
    rng = random.Random(0)
    for _ in range(500):
        one, other = (set(rng.sample(POINTS, rng.randint(0, len(POINTS)))) for _ in range(2))
        left, right = CharSet.of(one), CharSet.of(other)
        assert left | right == CharSet.of(one | other)
        assert left & right == CharSet.of(one & other)
        assert left - right == CharSet.of(one - other)
        assert {char for char in POINTS if char in ~left} == set(POINTS) - one
        assert "x" in ~left and ~~left == left
