"""Seeded BPE dropout. The generator is SplitMix64, which C++ repeats bit for bit."""

_MASK = (1 << 64) - 1


def mix(value: int) -> int:
    value &= _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


class Dropout:
    """Decides at random which merges are skipped, in a way that a seed and a document's number repeat."""

    def __init__(self, probability: float, seed: int) -> None:
        self.threshold = round(probability * (1 << 32))
        self.seed = seed & _MASK
        self._state = 0

    def copy(self, seed_offset: int = 0) -> "Dropout":
        return Dropout(self.threshold / (1 << 32), self.seed + seed_offset)

    def begin_document(self, number: int) -> None:
        """Each document has its own stream, so the result does not depend on how work is shared."""
        self._state = mix(mix(self.seed) + number)

    def skips(self) -> bool:
        self._state = self._state + 0x9E3779B97F4A7C15 & _MASK
        return mix(self._state) >> 32 < self.threshold
