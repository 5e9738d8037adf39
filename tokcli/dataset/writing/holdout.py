"""Which documents are held out."""

from tokcli.models.dropout import mix


class Holdout:
    """One at random from each run of 1/fraction documents, so the share is right to within one document.

    The choice depends on the seed and the document's number alone: not on the tokenizer, nor on what follows.
    """

    def __init__(self, fraction: float, seed: int) -> None:
        from fractions import Fraction

        self._held, self._of = Fraction(repr(fraction)).as_integer_ratio()
        self._seed = mix(seed)

    def among(self, first: int, count: int) -> list[int]:
        """Return which of `count` documents are held out, from number `first` on. Both count from 0."""
        runs = range(first * self._held // self._of, (first + count - 1) * self._held // self._of + 1)
        chosen = (self._choice(run) - first for run in runs)
        return [index for index in chosen if 0 <= index < count]

    def _choice(self, run: int) -> int:
        start, end = -(-run * self._of // self._held), -(-(run + 1) * self._of // self._held)
        return start + mix(self._seed + run) % (end - start)
