"""The tokens that a vocabulary starts with: reserved ones, then single characters."""

from collections.abc import Iterable

from tokcli.models.base import byte_token
from tokcli.text.byte_alphabet import ALPHABET
from tokcli.training.counts.statistics import CharacterCount, count_characters
from tokcli.training.goal import TrainingGoal


def reserved_tokens(specials: Iterable[str], *, byte_fallback: bool) -> list[str]:
    return list(dict.fromkeys((*specials, *(map(byte_token, range(256)) if byte_fallback else ()))))


def covered_characters(goal: TrainingGoal) -> dict[str, CharacterCount]:
    """Return the commonest characters that together make up the wanted share of the text, commonest first."""
    counts = count_characters(goal.counter)
    characters = sorted((char for char in counts if not _is_raw_byte(char)), key=lambda c: (-counts[c].total, c))
    uncovered = sum(counts[char].total for char in characters) * (1 - goal.character_coverage)
    while len(characters) > 1 and (uncovered := uncovered - counts[characters[-1]].total) >= 0:
        characters.pop()
    return {char: counts[char] for char in characters}


def alphabet_of(goal: TrainingGoal, *, is_byte_level: bool) -> dict[str, CharacterCount]:
    return dict.fromkeys(ALPHABET, CharacterCount(0, True)) if is_byte_level else covered_characters(goal)


def symbols(alphabet: dict[str, CharacterCount], prefix: str, suffix: str) -> list[str]:
    """Return each character in every form that a word may need, so that a known one is never unknown in a new place."""
    joining = sorted(char for char, count in alphabet.items() if count.has_neighbours)
    alone = [char + suffix for char in sorted(alphabet)]
    inside = [*joining, *(prefix + char for char in joining), *(prefix + char + suffix for char in joining)]
    return list(dict.fromkeys(inside + alone if suffix else alone + inside))


def require_room(goal: TrainingGoal, reserved: list[str], symbols: list[str], *, is_byte_level: bool) -> list[str]:
    """Return the first tokens of the vocabulary."""
    tokens = list(dict.fromkeys(reserved + symbols))
    what = f"the {len(reserved)} reserved tokens and the alphabet of {len(tokens) - len(reserved)}"
    goal.require_room(len(tokens), what, "" if is_byte_level else ", or lower --character-coverage")
    return tokens


def _is_raw_byte(char: str) -> bool:
    return "\udc80" <= char <= "\udcff"
