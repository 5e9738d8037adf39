"""Shrinking a WordPiece, Unigram or word vocabulary to the tokens that save the most."""

from tokcli.models.base import Model
from tokcli.training.statistics import count_tokens
from tokcli.training.task import Task

_LEAST_STEP = 0.03


def least_useful(task: Task, model: Model, removable: set[str], count: int) -> set[str]:
    """Tokens go in rounds, since taking one away sends its text to others."""
    removed: set[str] = set()
    while len(removed) < count:
        task.progress("selecting", len(removed), count)
        current = model.hiding(removed)
        uses = count_tokens(task.counter, current)
        ids = model.vocab
        savings = {
            token: uses[ids[token]] and uses[ids[token]] * current.saving(token) for token in removable - removed
        }
        ranked = sorted(savings, key=lambda token: (savings[token], -ids[token]))
        unused = sum(not saving for saving in savings.values())
        remaining = count - len(removed)
        removed.update(ranked[: min(remaining, max(unused, remaining // 2, int(task.vocab_size * _LEAST_STEP), 1))])
    return removed
