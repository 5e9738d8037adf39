"""What every training algorithm is given, and what it gives back."""

from dataclasses import dataclass
from typing import NamedTuple

from tokcli.errors import UsageError
from tokcli.models.base import Model
from tokcli.pipeline.pipeline import Pipeline
from tokcli.progress import Progress
from tokcli.runtime.counter import WordCounter

NO_LIMIT = 1 << 40


@dataclass(frozen=True)
class TrainingGoal:
    counter: WordCounter
    vocab_size: int
    min_count: int
    max_token_length: int | None
    character_coverage: float
    progress: Progress

    def require_room(self, least: int, what: str, remedy: str = "") -> None:
        if self.vocab_size < least:
            raise UsageError(
                f"a vocabulary of {self.vocab_size} cannot hold {what}; give --vocab-size {least} or more{remedy}"
            )


class Trained(NamedTuple):
    model: Model
    tokens: int | None = None  # what the counted text takes, if training has found that out


class Result(NamedTuple):
    pipeline: Pipeline
    tokens: int | None  # what the counted text takes, if training has found that out
    new_to_old: dict[int, list[int]]  # after extending
    old_to_new: dict[int, int]  # after pruning
