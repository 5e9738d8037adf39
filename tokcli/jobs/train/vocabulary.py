"""Training a tokenizer: a new one, a larger one or a smaller one."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

from tokcli.errors import InputError, UsageError, plural, require_range, warn
from tokcli.jobs.train.counts import Counts
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.spec import MAX_ID
from tokcli.progress import Progress, no_progress
from tokcli.tasks.counting import WordRules
from tokcli.training import fresh
from tokcli.training.adapt import extend, prune
from tokcli.training.adapt.base import check_ids, with_specials
from tokcli.training.counts.statistics import count_tokens
from tokcli.training.goal import Result, TrainingGoal
from tokcli.training.options import DEFAULT_MIN_FREQUENCY, DEFAULT_VOCAB_SIZE, TrainingOptions
from tokcli.training.recipe import make_recipe

if TYPE_CHECKING:
    from tokcli.jobs.train.dictionary import DictionaryJob

_FOR_PRUNING = ("bos_token", "eos_token", "pad_token")
_FOR_EXTENDING = (*_FOR_PRUNING, "special_tokens", "min_frequency", "max_token_length", "character_coverage")
# With byte fallback nothing is lost by leaving out the very rarest characters.
_COVERAGE_WITH_FALLBACK = 0.99995


class TrainJob:
    def __init__(
        self,
        options: TrainingOptions,
        *,
        like: Pipeline | None = None,
        extending: Pipeline | None = None,
        pruning: Pipeline | None = None,
        max_words: int | None = None,
        jobs: int | None = None,
        progress: Progress = no_progress,
    ) -> None:
        if sum(base is not None for base in (like, extending, pruning)) > 1:
            raise UsageError("--like, --extend and --prune do different things; choose one")
        require_range("--max-words", max_words, 1, 1 << 32)
        self._options, self._progress = options, progress
        like, extending, pruning = (base and base.as_in_hf for base in (like, extending, pruning))
        for pipeline in filter(None, (like, extending, pruning)):
            check_ids(pipeline)
        self.base = extending or pruning
        self._extending = extending and with_specials(extending, options, may_add=True)
        self._pruning = pruning and with_specials(pruning, options, may_add=False)
        if self.base:
            allowed = _FOR_PRUNING if pruning else _FOR_EXTENDING
            fixed = [entry.name for entry in fields(options) if entry.name not in allowed]
            options.refuse(fixed, "to an existing tokenizer, whose pipeline stays as it is; leave it out")
            self._recipe, self.pipeline = None, self._extending or self._pruning or self.base
        else:
            self._recipe = make_recipe(options, like)
            self.pipeline = self._recipe.skeleton
        if extending:
            extend.check_extensible(extending)
        if extending and extending.is_byte_level:
            options.refuse(["character_coverage"], "to a byte-level model, which has a token for every byte")
        rules = WordRules(self.pipeline, options.pattern is not None, bool(extending), bool(pruning))
        self.counts = Counts(rules, self._described(), max_words, jobs, progress)

    def _described(self) -> dict[str, Any]:
        """All that decides which words are counted. Saved counts hold it, so its form belongs to their format."""
        pipeline, segmenter = self.pipeline, self.pipeline.definition.segmenter
        tokens = sorted(list(token) for token in pipeline.added.values())
        rule = "extending" if self._extending else "own pattern" if self._options.pattern is not None else "usual"
        if self._pruning:  # its vocabulary decides where words are cut
            from tokcli.formats.fingerprint import fingerprint

            rule = f"pruning {fingerprint(pipeline)['sha256']}"
        return {
            "normalizer": pipeline.components["normalizer"],
            "pre_tokenizer": pipeline.components["pre_tokenizer"],
            "special_tokens": tokens,
            "language": segmenter and vars(segmenter)["lang"],
            "purpose": rule,
        }

    def check_errors_policy(self, errors: str) -> None:
        if errors == "bytes" and not (self.pipeline.is_byte_level or self.pipeline.model.byte_fallback):
            raise UsageError("--errors bytes needs a byte-level or byte-fallback model; use replace or skip")

    def target_size(self, vocab_size: int | None, add: int | None) -> int:
        """The size that is asked for, checked as far as it can be before any text is read."""
        require_range("--vocab-size", vocab_size, 1, MAX_ID)
        require_range("--add", add, 1, MAX_ID)
        if self._extending and (add is None) == (vocab_size is None):
            raise UsageError("--extend needs to know how many tokens to add; give either --add or --vocab-size")
        if add is not None and not self._extending:
            raise UsageError("--add goes with --extend; for a new vocabulary, give --vocab-size")
        size = (self.base or self.pipeline).vocab_size + add if add else vocab_size or DEFAULT_VOCAB_SIZE
        least = max(self.base.vocab_size + 1, self.pipeline.vocab_size) if self.base and self._extending else 1
        require_range("the new size" if add else "--vocab-size", size, least, MAX_ID)
        if self._recipe:
            fresh.check_size(self._recipe, self._goal(size))
        if self._pruning:
            prune.essential_ids(self._pruning, self._goal(size))
        return size

    def train(self, size: int) -> Result:
        self.counts.drop_rarest()
        if self.counts.is_empty:
            raise InputError("there is no text to train on; give a corpus that is not empty")
        self._warn_of_dropped_words()
        try:
            result = self._train(self._goal(size))
        except OverflowError as error:
            raise InputError(f"cannot train on {error}; bound them with --max-words") from None
        reached = result.pipeline.vocab_size
        if reached < size and not (self._recipe and self._recipe.algorithm == "char" and size == DEFAULT_VOCAB_SIZE):
            remedy = "add text" + (
                " or lower --min-frequency" if self._goal(size).min_count > self.counts.scale else ""
            )
            remedy += " or raise --max-token-length" * bool(self._options.max_token_length)
            warn(f"the corpus is too small for {size:,} tokens, so the vocabulary has {reached:,}; {remedy}")
        return result

    def tokens_with(self, pipeline: Pipeline) -> tuple[int, int]:
        """How many tokens the counted text takes and how many of them are unknown, at the scale of the counts."""
        uses, unk_id = count_tokens(self.counts.counter, pipeline.model), pipeline.model.unk_id
        return sum(uses), 0 if unk_id is None else uses[unk_id]

    def _goal(self, size: int) -> TrainingGoal:
        options = self._options
        min_frequency = options.min_frequency
        if min_frequency is None:
            min_frequency = 0 if self._recipe and self._recipe.algorithm == "char" else DEFAULT_MIN_FREQUENCY
        coverage = options.character_coverage or (_COVERAGE_WITH_FALLBACK if self.pipeline.model.byte_fallback else 1.0)
        min_count = min_frequency * self.counts.scale
        return TrainingGoal(self.counts.counter, size, min_count, options.max_token_length, coverage, self._progress)

    def _train(self, goal: TrainingGoal) -> Result:
        if self._recipe:
            definition, trained = fresh.train_fresh(self._recipe, goal)
            return Result(Pipeline(definition), trained.tokens, {}, {})
        if self._extending and self.base:
            definition, trained = extend.extend(self._extending, goal)
            return Result(Pipeline(definition), trained.tokens, extend.replaced_ids(self.base, trained.model), {})
        definition, new_ids = prune.prune(self.pipeline, goal)
        return Result(Pipeline(definition), None, {}, new_ids)

    def _warn_of_dropped_words(self) -> None:
        counts = self.counts
        if counts.dropped_words:
            warn(
                f"--max-words dropped {plural(counts.dropped_words, 'rare word')}, "
                f"with {plural(counts.dropped_count // counts.scale, 'occurrence')} in all"
            )


def new_job(
    options: TrainingOptions,
    *,
    like: Pipeline | None,
    extend: Pipeline | None,
    prune: Pipeline | None,
    dictionary_for: Pipeline | None,
    max_words: int | None,
    jobs: int | None,
    progress: Progress = no_progress,
) -> "TrainJob | DictionaryJob":
    if dictionary_for is None:
        return TrainJob(
            options, like=like, extending=extend, pruning=prune, max_words=max_words, jobs=jobs, progress=progress
        )
    from tokcli.jobs.train.dictionary import DictionaryJob

    if any(other is not None for other in (like, extend, prune, max_words)):
        raise UsageError("--dictionary-for does not go with --like, --extend, --prune or --max-words; leave them out")
    return DictionaryJob(options, dictionary_for, jobs, progress)
