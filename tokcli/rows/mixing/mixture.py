"""What a user asks of a mixture."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tokcli.core.errors import UsageError, flag, stop
from tokcli.core.options import Amount

if TYPE_CHECKING:
    from fractions import Fraction

MOST_SOURCES = 1 << 13
SHARE, WHOLE = "millionths", 10**6  # A budget in this unit is a share of the mixture's tokens.


class Portion(NamedTuple):
    """How much of one source is wanted. With neither a weight nor a budget, it is taken once."""

    name: str
    weight: float | None = None
    budget: Amount | None = None

    @property
    def share(self) -> int:
        return self.budget.size if self.budget and self.budget.unit == SHARE else 0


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

    def check_shares(self) -> None:
        shares = [portion.share for portion in self.portions]
        if sum(shares) > WHOLE or all(shares) != (sum(shares) == WHOLE):
            remedy = "make them 100%" if all(shares) else "leave some for the sources that have none"
            raise UsageError(f"the shares in {flag('--budget')} add up to {100 * sum(shares) / WHOLE:g}%; {remedy}")

    def described(self) -> dict[str, Any]:
        """Return the choices as a manifest's settings hold them. Each appears only if it is made."""
        portions = [
            {"weight": portion.weight or 1.0} if not portion.budget else {portion.budget.unit: portion.budget.size}
            for portion in self.portions
        ]
        chosen = {"shuffle": self.shuffle, "max_tokens": self.max_tokens, "mixture": self.has_portions and portions}
        return {name: value for name, value in chosen.items() if value}


def epochs_of(mixture: Mixture, size_of: Callable[[int, str], int]) -> "list[Fraction]":
    """Return how often each source is to be taken. `size_of` measures a source in "tokens" or in "bytes".

    Sources with a share get that much of the tokens, and the others divide the rest as their weights and budgets say.
    """
    from fractions import Fraction

    def asked(source: int, portion: Portion) -> Fraction:
        if portion.budget and not portion.share:
            return Fraction(portion.budget.size, size_of(source, portion.budget.unit) or 1)
        return Fraction(repr(portion.weight or 1))

    epochs = [asked(*entry) for entry in enumerate(mixture.portions)]
    shares = [Fraction(portion.share, WHOLE) for portion in mixture.portions]
    if not (any(shares) or mixture.max_tokens):
        return epochs
    tokens, rest = [size_of(source, "tokens") for source in range(len(epochs))], 1 - sum(shares)
    others = sum(times * size for times, size, share in zip(epochs, tokens, shares, strict=True) if not share)
    most = [size / share for size, share in zip(tokens, shares, strict=True) if share]
    total = mixture.max_tokens or min(most + ([others / rest] if rest else []))
    scale = Fraction(total * rest / (others or 1))
    if any(shares) and scale > 1:
        stop(
            f"the sources with no share have only {int(others):,} tokens for the other {float(rest):.0%}; lower "
            f"{flag('--max-tokens')}, or repeat them with {flag('--weight')}",
            UsageError,
        )
    scale = scale if any(shares) else min(scale, Fraction(1))
    sources = zip(epochs, tokens, shares, strict=True)
    return [Fraction(share * total) / (size or 1) if share else times * scale for times, size, share in sources]


def held_out_input(source: int) -> int:
    """Return the number under which a mixture's totals count a source's held-out documents."""
    return -1 - source


def stop_repeating(portion: Portion, size: str) -> None:
    stop(
        f"{portion.name} has only {size}, which is under its budget; lower {flag('--budget')}, or repeat it with "
        f"{flag('--weight')}",
        UsageError,
    )
