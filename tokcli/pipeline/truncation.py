"""How texts and pairs are cut to a maximum length, and into which windows the rest overflows."""

from dataclasses import dataclass

from tokcli.errors import InputError, UsageError, require_choice

STRATEGIES = ("longest_first", "only_first", "only_second")
SIDES = ("right", "left")


@dataclass(frozen=True)
class Truncation:
    """The settings by which a text or a pair is cut to a maximum length."""

    max_length: int
    stride: int = 0
    strategy: str = "longest_first"
    side: str = "right"

    def __post_init__(self) -> None:
        require_choice("truncation", self.strategy, STRATEGIES)
        require_choice("truncation side", self.side, SIDES)
        if self.stride < 0:
            raise UsageError(f"the stride cannot be {self.stride}; give 0 or more")

    def room(self, inserted: int) -> int:
        if self.max_length < max(inserted, 1):
            raise UsageError(f"a maximum length of {self.max_length} leaves no room; give {inserted + 1} or more")
        return self.max_length - inserted

    def lengths(self, lengths: list[int], inserted: int) -> list[int]:
        """Return how many tokens of each text to keep."""
        room = self.room(inserted)
        excess = sum(lengths) - room
        if excess <= 0 or room == 0:
            return [min(length, room) for length in lengths]
        if self.strategy == "longest_first" and len(lengths) == 2:
            shorter = min(*lengths, room // 2)
            return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
        chosen = int(self.strategy == "only_second")
        if chosen >= len(lengths) or lengths[chosen] <= excess:
            raise InputError(f"{self.strategy} cannot remove {excess} tokens; use longest_first")
        return [length - excess * (index == chosen) for index, length in enumerate(lengths)]

    def windows(self, total: int, length: int) -> list[slice]:
        """Return the tokens that are kept, then those that overflow; each window repeats `stride` tokens."""
        if length >= total or length == 0:
            return [slice(0, length)] + [slice(0, total)] * (length < total)
        if self.stride >= length:
            raise UsageError(f"a stride of {self.stride} never advances; give less than {length}")
        starts = range(0, total - self.stride, length - self.stride)
        if self.side == "right":
            return [slice(start, start + length) for start in starts]
        return [slice(max(total - start - length, 0), total - start) for start in starts]
