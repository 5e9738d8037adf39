"""Language-parity BPE: each merge is chosen for the language that is compressed worst.

Every language has its own training text, and its side of a parallel text. The language whose side takes the most tokens
gets its commonest pair merged, in the text of all languages. These are the rules of HF's ParityBpeTrainer.
"""

from collections import Counter, deque

from tokcli.storage.background import Background
from tokcli.training.algorithms.merges import Learners
from tokcli.training.goal import NEVER, Parity, TrainingGoal

# In the window form, a language is passed over once it has had more than this many times its equal share of the window.
_ALPHA = 2


class ParityLearner:
    """Stands in for one MergeLearner, and holds one for each text."""

    def __init__(self, goal: TrainingGoal, parity: Parity, learners: Learners) -> None:
        self._learners, self._window, self._global_merges = learners, parity.window, parity.global_merges
        texts = [(language.training, goal.min_count) for language in parity.languages]
        # No pair is ever chosen from a parallel text, which is only there to be measured.
        texts += [(language.parallel, NEVER) for language in parity.languages]
        texts += [(goal.counter, goal.min_count)] * bool(parity.global_merges)
        with Background(parity.threads) as background:
            self._all = [pending.result() for pending in [background.submit(learners.of, *text) for text in texts]]
        count = len(parity.languages)
        self._training, self._parallel = self._all[:count], slice(count, 2 * count)
        self._lengths = [learner.tokens for learner in self._all[self._parallel]]  # of the parallel text
        self._active = list(range(count))  # A language retires when it has no pair left that is frequent enough.
        self._chosen: int | None = None  # It stays chosen until the caller merges one of its pairs.
        self._recent, self._turns = deque[int](), Counter[int]()

    @property
    def tokens(self) -> int:
        return sum(learner.tokens for learner in self._training)

    def take_best(self) -> tuple[int, int, int]:
        if self._global_merges:
            return self._all[-1].take_best()
        while self._active:
            if self._chosen is None:
                self._chosen = self._choose()
            left, right, count = self._training[self._chosen].take_best()
            if count:
                return left, right, count
            self._active.remove(self._chosen)
            self._chosen = None
        return 0, 0, 0

    def merge(self, left: int, right: int) -> None:
        self._lengths = self._learners.merge_in_all(self._all, left, right)[self._parallel]
        self._chosen = None
        if self._global_merges == 1:
            self._all.pop()  # The learner for all languages together is the last, and has done its work.
        self._global_merges = max(self._global_merges - 1, 0)

    def _choose(self) -> int:
        """Of languages that take equally many tokens, the first is chosen."""
        tokens = self._lengths
        if not self._window:
            return max(self._active, key=tokens.__getitem__)
        ranked = sorted(self._active, key=tokens.__getitem__, reverse=True)
        most = _ALPHA / len(tokens)
        chosen = next((language for language in ranked if self._turns[language] / self._window <= most), ranked[-1])
        self._recent.append(chosen)
        self._turns[chosen] += 1
        if len(self._recent) > self._window:
            self._turns[self._recent.popleft()] -= 1
        return chosen
