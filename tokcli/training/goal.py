"""What every training algorithm is given and gives back: its counts, its alphabet, and its rules for new tokens."""

import codecs
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tokcli.core.errors import UsageError, flag, quote
from tokcli.core.progress import Progress
from tokcli.engine.counter import WordCounter
from tokcli.engine.kernels.backend import native
from tokcli.engine.kernels.lowering import lower_model
from tokcli.engine.models.base import Model
from tokcli.engine.text.byte_alphabet import to_text, unspell

TokenRule = Callable[[str], bool]  # It takes a token as the vocabulary spells it, with no affix.

_UNFINISHED_CHARACTER = re.compile(rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z")

NO_LIMIT = 1 << 40
NEVER = 1 << 63  # As a least count, it lets no pair be chosen.


class Language(NamedTuple):
    """The word counts of one language, for language-parity BPE."""

    training: WordCounter
    parallel: WordCounter  # its side of a text that all languages share


class Parity(NamedTuple):
    """The languages and the settings of language-parity BPE."""

    languages: Sequence[Language]
    global_merges: int  # So many come first, and are chosen by the counts of all languages together.
    window: int | None
    threads: int


@dataclass(frozen=True)
class TrainingGoal:
    """The word counts to train on, and the size and the limits of the vocabulary."""

    counter: WordCounter
    vocab_size: int
    min_count: int
    max_token_length: int | None
    character_coverage: float
    progress: Progress
    rules: Sequence[TokenRule] = ()
    placeholders: int = 0  # that will follow, and that `vocab_size` does not count
    parity: Parity | None = None
    kept: frozenset[int] = frozenset()  # The model needs these ids, so pruning leaves them.
    has_chunks: bool = False  # What was counted are the long chunks of superword BPE, and not words.

    def allows(self, token: str) -> bool:
        return all(rule(token) for rule in self.rules)

    def require_room(self, least: int, what: str, remedy: str = "") -> None:
        if self.vocab_size < least:
            size, least = self.vocab_size + self.placeholders, least + self.placeholders
            what += " beside the placeholders" * bool(self.placeholders)
            raise UsageError(
                f"a vocabulary of {size} cannot hold {what}; give {flag('--vocab-size', least)} or more{remedy}"
            )


class Trained(NamedTuple):
    """The model that a training algorithm has made."""

    model: Model
    tokens: int | None = None  # what the counted text takes, if training has found that out


class CharacterCount(NamedTuple):
    """How often one character occurs in the counted words."""

    total: int
    has_neighbours: bool  # it occurs in a word of several characters


def count_characters(counter: WordCounter) -> dict[str, CharacterCount]:
    if compiled := counter.compiled():
        seen = native.count_characters(*compiled)
        return {chr(point): CharacterCount(total, has_neighbours) for point, total, has_neighbours in seen}
    counts: dict[str, CharacterCount] = {}
    for word, count in counter.words():
        for char in word:
            total, has_neighbours = counts.get(char, (0, False))
            counts[char] = CharacterCount(total + count, has_neighbours or len(word) > 1)
    return counts


def count_tokens(counter: WordCounter, model: Model) -> list[int]:
    """Return how often the model uses each id."""
    vocab_size = max(max(model.vocab.values(), default=-1) + 1, model.size)
    if (lowered := lower_model(model)) and (compiled := counter.compiled()):
        try:
            return native.count_tokens(*compiled, lowered, vocab_size)
        except native.UnencodableError:
            pass  # the Python model says what is wrong
    counts = [0] * vocab_size
    for word, count in counter.words():
        for id_, _, _ in model.tokenize(word):
            counts[id_] += count
    return counts


def covered_characters(goal: TrainingGoal) -> dict[str, CharacterCount]:
    """Return the commonest characters that together make up the wanted share of the text, commonest first.

    A surrogate stands for a byte that is not UTF-8, and is no character.
    """
    counts = count_characters(goal.counter)
    characters = sorted(
        (char for char in counts if not "\udc80" <= char <= "\udcff"), key=lambda c: (-counts[c].total, c)
    )
    uncovered = sum(counts[char].total for char in characters) * (1 - goal.character_coverage)
    while len(characters) > 1 and (uncovered := uncovered - counts[characters[-1]].total) >= 0:
        characters.pop()
    return {char: counts[char] for char in characters}


def affixes(model: Model) -> tuple[str, str]:
    """Return the marks of a token that continues a word, and of one that ends it."""
    return getattr(model, "prefix", ""), getattr(model, "suffix", "")


def bare(token: str, prefix: str, suffix: str) -> str:
    return token.removeprefix(prefix).removesuffix(suffix)


def symbols(alphabet: dict[str, CharacterCount], prefix: str, suffix: str) -> list[str]:
    """Return each character in every form that a word may need, so that a known one is never unknown in a new place."""
    joining = sorted(char for char, count in alphabet.items() if count.has_neighbours)
    alone = [char + suffix for char in sorted(alphabet)]
    inside = [*joining, *(prefix + char for char in joining), *(prefix + char + suffix for char in joining)]
    return list(dict.fromkeys(inside + alone if suffix else alone + inside))


def keeps_characters_whole(token: str) -> bool:
    """Allow a byte-level token that is whole characters, or the start of a single one."""
    data = unspell(token)
    try:
        return codecs.utf_8_decode(data, "strict", False)[1] in (0, len(data))
    except UnicodeDecodeError:
        return False


def script_rule(scripts: Sequence[str], *, is_byte_level: bool) -> TokenRule:
    """Allow a token that has a character of these scripts and none of another, so that it occurs in no other text.

    Spaces, digits and punctuation belong to no script. The first bytes of a character count if they settle its script.
    """
    import regex

    for name in scripts:
        try:
            regex.compile(rf"\p{{Script={name if name.isidentifier() else ''}}}")
        except regex.error:
            raise UsageError(
                f"{flag('--script')} cannot be {quote(name)}; give a Unicode script such as Cyrillic, Devanagari or Han"
            ) from None
    classes = "".join(rf"\p{{Script={name}}}" for name in scripts)
    own = regex.compile(f"[{classes}]")
    other = regex.compile(rf"[^{classes}\p{{Script=Common}}\p{{Script=Inherited}}\p{{Script=Unknown}}]")

    @cache
    def begins_own(start: bytes) -> bool:
        characters = _characters_that_begin(start)
        return bool(own.search(characters)) and not other.search(characters)

    def allows(token: str) -> bool:
        text = to_text(data := unspell(token)) if is_byte_level else token
        if other.search(text):
            return False
        unfinished = is_byte_level and _UNFINISHED_CHARACTER.search(data)
        return bool(own.search(text) or (unfinished and begins_own(unfinished[0])))

    return allows


def _characters_that_begin(start: bytes) -> str:
    size = 2 + (start[0] >= 0xE0) + (start[0] >= 0xF0)
    first = start[0] & 0x7F >> size
    for byte in start[1:]:
        first = first << 6 | byte & 0x3F
    free_bits = 6 * (size - len(start))
    least = (0x80, 0x800, 0x10000)[size - 2]
    return "".join(map(chr, range(max(first << free_bits, least), min(first + 1 << free_bits, 0x110000))))
