"""What a user asks of a mixture."""

from typing import Any, NamedTuple

from tokcli.core.errors import UsageError, flag, stop
from tokcli.core.options import Amount

MOST_SOURCES = 1 << 13


class Portion(NamedTuple):
    """How much of one source is wanted. With neither a weight nor a budget, it is taken once."""

    name: str
    weight: float | None = None
    budget: Amount | None = None


class Mixture(NamedTuple):
    """The sources of an encode job with their weights and budgets, and how they are shuffled and cut off."""

    portions: tuple[Portion, ...]
    shuffle: bool = False
    max_tokens: int | None = None
    seed: int = 0
    val_fraction: float | None = None

    @property
    def has_portions(self) -> bool:
        return any(portion.weight is not None or portion.budget for portion in self.portions)

    @property
    def is_head(self) -> bool:
        """This says whether only the first tokens are wanted, so that the rest need not be read."""
        return not (self.shuffle or self.has_portions)

    @property
    def has_quotas(self) -> bool:
        """This says whether the sources have to be measured before any of their documents can be chosen."""
        return self.has_portions or bool(self.max_tokens and self.shuffle)

    def described(self) -> dict[str, Any]:
        """Return the choices as a manifest's settings hold them. Each appears only if it is made."""
        portions = [
            {"weight": portion.weight or 1.0} if not portion.budget else {portion.budget.unit: portion.budget.size}
            for portion in self.portions
        ]
        chosen = {"shuffle": self.shuffle, "max_tokens": self.max_tokens, "mixture": self.has_portions and portions}
        return {name: value for name, value in chosen.items() if value}


def held_out_input(source: int) -> int:
    """Return the number under which a mixture's totals count a source's held-out documents."""
    return -1 - source


def stop_repeating(portion: Portion, size: str) -> None:
    stop(
        f"{portion.name} has only {size}, which is under its budget; lower {flag('--budget')}, or repeat it with "
        f"{flag('--weight')}",
        UsageError,
    )
