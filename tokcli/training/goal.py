"""What every training algorithm is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokcli.errors import UsageError
from tokcli.models.base import Model
from tokcli.pipeline.pipeline import Pipeline
from tokcli.progress import Progress
from tokcli.runtime.counter import WordCounter
from tokcli.training.token_rules import TokenRule, any_token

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
    allows: TokenRule = any_token
    placeholders: int = 0  # that will follow, and that `vocab_size` does not count
    parity: Parity | None = None
    has_chunks: bool = False  # What was counted are the long chunks of superword BPE, and not words.

    def require_room(self, least: int, what: str, remedy: str = "") -> None:
        if self.vocab_size < least:
            size, least = self.vocab_size + self.placeholders, least + self.placeholders
            what += " beside the placeholders" * bool(self.placeholders)
            raise UsageError(f"a vocabulary of {size} cannot hold {what}; give --vocab-size {least} or more{remedy}")


class Trained(NamedTuple):
    """The model that a training algorithm has made."""

    model: Model
    tokens: int | None = None  # what the counted text takes, if training has found that out


class Result(NamedTuple):
    """The finished tokenizer, and how its ids relate to those of its base."""

    pipeline: Pipeline
    tokens: int | None  # what the counted text takes, if training has found that out
    new_to_old: dict[int, list[int]]  # after extending
    old_to_new: dict[int, int]  # after pruning
    id_map: bytes | None = None  # the file that holds either of those
    superwords: int | None = None  # that were learned. `tokens` are then those of the sample.
