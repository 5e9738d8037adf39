"""Training a tokenizer: a new one, a larger one or a smaller one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tokcli.analysis.parallel import require_parallel
from tokcli.errors import InputError, UsageError, note, plural, require_range
from tokcli.execution.cpus import worker_count
from tokcli.jobs.train import checks
from tokcli.jobs.train.counts import CountedText, Counts
from tokcli.jobs.train.languages import count_parallel_text
from tokcli.models.bpe import Bpe
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.safe_boundaries import find_boundary
from tokcli.pipeline.spec import MAX_ID
from tokcli.progress import Progress, no_progress
from tokcli.runtime.counter import CounterPlan, WordCounter
from tokcli.tasks.counting import WordRules
from tokcli.text.byte_alphabet import ALPHABET
from tokcli.training import fresh, superwords
from tokcli.training.adapt import extend, prune
from tokcli.training.adapt.base import check_ids, with_specials
from tokcli.training.adapt.edits import Edits
from tokcli.training.adapt.placeholders import new_placeholders
from tokcli.training.adapt.renumber import with_specials_last
from tokcli.training.counts.statistics import count_tokens
from tokcli.training.goal import NO_LIMIT, Language, Parity, Result, TrainingGoal
from tokcli.training.options import DEFAULT_MIN_FREQUENCY, DEFAULT_VOCAB_SIZE, TrainingOptions
from tokcli.training.recipe import make_recipe
from tokcli.training.token_rules import TokenRule, all_of, any_token, keeps_characters_whole, script_rule

if TYPE_CHECKING:
    from tokcli.jobs.train.dictionary import DictionaryJob
    from tokcli.jobs.train.record import TrainingRecord

# With byte fallback nothing is lost by leaving out the very rarest characters.
_COVERAGE_WITH_FALLBACK = 0.99995
_SOME_LINES = b"One line of text.\n" * 128


class TrainJob:
    """Checks the options of training, holds the word counts, and trains a tokenizer from them."""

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
        seed: int = 0,
        chat_template: str | None = None,
    ) -> None:
        if sum(base is not None for base in (like, extending, pruning)) > 1:
            raise UsageError("--like, --extend and --prune do different things; choose one")
        self._options, self._progress, self._jobs, self._chat_template = options, progress, jobs, chat_template
        like, extending, pruning = (base and base.as_in_hf for base in (like, extending, pruning))
        for pipeline in filter(None, (like, extending, pruning)):
            check_ids(pipeline)
        self.base = extending or pruning
        self._extending = extending and with_specials(extending, options, may_add=True)
        self._pruning = pruning and with_specials(pruning, options, may_add=False)
        if self.base:
            checks.check_adapting(options, prunes=bool(pruning))
            self._recipe, self.pipeline = None, self._extending or self._pruning or self.base
        else:
            self._recipe = make_recipe(options, like)
            self.pipeline = self._recipe.skeleton
        if extending:
            extend.check_extensible(extending)
        if extending and extending.is_byte_level:
            options.refuse(["character_coverage"], "to a byte-level model, which has a token for every byte")
        is_open = options.superwords is None and options.pattern is None
        self._superword_share = superwords.superword_share(like) if like and is_open else 0
        self.learns_superwords = learns = bool(options.superwords or self._superword_share)
        checks.check_method(
            options, self.pipeline, is_bpe=self._is_bpe, extends=bool(extending), learns_superwords=learns
        )
        if chat_template:
            checks.check_template(self.pipeline, chat_template)
        self._allows = self._token_rule()
        rules = WordRules(
            self.pipeline, options.pattern is not None, bool(extending), bool(pruning), bool(options.digits)
        )
        size = options.sample_size if learns else 0
        self.counts = Counts(rules, self._described(), max_words, jobs, progress, sample_size=size, seed=seed)
        self._parallel_sizes: dict[str, int] = {}
        self._parallel = Counts(rules, self._described(), None, 1, no_progress, sample_size=size and NO_LIMIT)

    @property
    def default_unit(self) -> str:
        """Byte-level tokens can hold line ends. A split with no safe boundary would need all of a file in memory."""
        steps = self.counts.rules.plan.stages.before_cache
        return "file" if self.pipeline.is_byte_level and find_boundary(steps, _SOME_LINES, errors="strict") else "line"

    @property
    def _is_bpe(self) -> bool:
        return self._recipe.algorithm == "bpe" if self._recipe else isinstance(self.pipeline.model, Bpe)

    def _token_rule(self) -> TokenRule:
        rule = keeps_characters_whole if self._options.whole_characters else any_token
        if not self._options.script:
            return rule
        return all_of(rule, script_rule(self._options.script, is_byte_level=self.pipeline.is_byte_level))

    @contextmanager
    def counting(self, language: str | None, record: "TrainingRecord | None") -> Iterator[None]:
        """Whatever is counted in this block belongs to the language whose parallel text is at this path."""
        if language is not None and (not self._is_bpe or self._pruning):
            raise UsageError("--parity chooses the merges of BPE; leave it out with other models and with --prune")
        if len(self.counts.unassigned.counter.table) if language else self.counts.languages:
            raise UsageError(
                "with --parity, all text has to belong to a language; give it for every input, or for none"
            )
        if record and language is not None:
            record.language = [*self.counts.languages, language].index(language) + 1
        if language is not None and language not in self.counts.languages:
            before = self._parallel.bytes_read
            count_parallel_text(self._parallel, language, record)
            self._parallel_sizes[language] = self._parallel.bytes_read - before
        with self.counts.of_language(language):
            yield

    def check_languages(self, has_languages: bool) -> None:
        if not has_languages:
            self._options.refuse(["global_merges", "parity_window"], "without --parity; add that, or leave it out")
        require_parallel(self._parallel_sizes)

    def _described(self) -> dict[str, Any]:
        """Return all that decides which words are counted.

        Saved counts hold it, so its form belongs to their format.
        """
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
        """Return the size that is asked for, checked as far as it can be before any text is read."""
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
        checks.check_room(self._options, self.pipeline, size, extends=bool(self._extending))
        if self._pruning:
            prune.essential_ids(self._pruning, self._goal(size))
        return size

    def train(self, size: int) -> Result:
        self.check_languages(bool(self.counts.languages))
        self.counts.drop_rarest()
        if self.counts.is_empty:
            raise InputError("there is no text to train on; give a corpus that is not empty")
        if dropped := self.counts.dropped_words:
            times = plural(self.counts.dropped_count // self.counts.scale, "occurrence")
            note(f"--max-words dropped {plural(dropped, 'rare word')}, with {times} in all")
        try:
            result = self._train(size)
        except OverflowError as error:
            raise InputError(f"cannot train on {error}; bound them with --max-words") from None
        reached = result.pipeline.vocab_size
        if reached < size and not (self._recipe and self._recipe.algorithm == "char" and size == DEFAULT_VOCAB_SIZE):
            remedy = "add text" + (
                " or lower --min-frequency" if self._goal(size).min_count > self.counts.scale else ""
            )
            remedy += ", or check that the text is in that --script" * bool(self._options.script)
            remedy += " or raise --max-token-length" * bool(self._options.max_token_length)
            note(f"The corpus is too small for {size:,} tokens, so the vocabulary has {reached:,}; {remedy}")
        return result

    def tokens_with(self, pipeline: Pipeline) -> tuple[int, int]:
        """Return how many tokens the counted text takes, and how many are unknown, at the scale of the counts."""
        uses, unk_id = count_tokens(self._all_words(), pipeline.model), pipeline.model.unk_id
        return sum(uses), 0 if unk_id is None else uses[unk_id]

    def _goal(self, size: int) -> TrainingGoal:
        options = self._options
        min_frequency = options.min_frequency
        if min_frequency is None:
            min_frequency = 0 if self._recipe and self._recipe.algorithm == "char" else DEFAULT_MIN_FREQUENCY
        coverage = options.character_coverage or (_COVERAGE_WITH_FALLBACK if self.pipeline.model.byte_fallback else 1.0)
        min_count = min_frequency * self.counts.scale
        limits = min_count, options.max_token_length, coverage
        return TrainingGoal(self.counts.counter, size, *limits, self._progress, self._allows)

    def _train(self, size: int) -> Result:
        options, learned = self._options, size - (self._options.reserve or 0)
        if self._pruning:
            definition, new_ids = prune.prune(self.pipeline, self._goal(size))
            return Result(Edits(chat_template=self._chat_template).apply(Pipeline(definition)), None, {}, new_ids)
        merges = max(learned - self.pipeline.vocab_size - len(ALPHABET), 0)
        later = options.superwords or round(self._superword_share * merges)
        goal = replace(self._goal(learned - later), placeholders=size - learned)
        goal = self._on_words(goal)
        definition, trained = (
            fresh.train_fresh(self._recipe, goal) if self._recipe else extend.extend(self.pipeline, goal)
        )
        pipeline, added = Pipeline(definition), None
        if self.learns_superwords:
            first = Pipeline(superwords.with_superword_split(pipeline, options.digits))
            trained = superwords.learn_superwords(first, self._on_chunks(self._goal(learned), first))
            pipeline = Pipeline(replace(first.definition, model=trained.model))
            added = pipeline.vocab_size - first.vocab_size
        if options.specials_last:
            pipeline = Pipeline(with_specials_last(pipeline))
        placeholders = new_placeholders(pipeline, options.reserve or 0)
        pipeline = Edits(special_tokens=tuple(placeholders), chat_template=self._chat_template).apply(pipeline)
        return Result(
            pipeline, trained.tokens, extend.replaced_ids(self.base, pipeline) if self.base else {}, {}, added
        )

    def _on_words(self, goal: TrainingGoal) -> TrainingGoal:
        if not self.counts.languages:
            return goal
        # Only the alphabet and the global merges need the counts of all languages together.
        needs_all = self._options.global_merges or self._extending or not self.pipeline.is_byte_level
        parity = self._parity(lambda text, _: text.counter, self._options.global_merges or 0)
        return replace(goal, counter=self._all_words() if needs_all else goal.counter, parity=parity)

    def _on_chunks(self, goal: TrainingGoal, first: Pipeline) -> TrainingGoal:
        """`first` has the merges of the first stage, and the split of the second."""
        plan = CounterPlan(superwords.chunk_stages(first))
        finder = partial(find_boundary, plan.stages.before_cache, errors="bytes")

        def chunks_of(text: CountedText, scale: int) -> WordCounter:
            counter = WordCounter(plan)
            for documents, weight in text.sample.blocks(finder) if text.sample else ():
                counter.count(documents, int(weight * scale))
            return counter

        if not self.counts.languages:
            return replace(goal, counter=chunks_of(self.counts.unassigned, self.counts.scale))
        done = _merge_count(first) - _merge_count(self.pipeline)
        parity = self._parity(chunks_of, max((self._options.global_merges or 0) - done, 0))
        together = [language.training for language in parity.languages if parity.global_merges]
        return replace(goal, counter=WordCounter.joined(plan, together), parity=parity)

    def _parity(self, counter_of: Callable[[CountedText, int], WordCounter], global_merges: int) -> Parity:
        languages = [
            Language(counter_of(text, self.counts.scale), counter_of(self._parallel.languages[name], 1))
            for name, text in self.counts.languages.items()
        ]
        return Parity(languages, global_merges, self._options.parity_window, worker_count(self._jobs))

    def _all_words(self) -> WordCounter:
        counters = [text.counter for text in self.counts.languages.values()]
        return WordCounter.joined(self.counts.rules.plan, counters) if counters else self.counts.counter


def _merge_count(pipeline: Pipeline) -> int:
    return len(pipeline.model.merge_ids) // 3 if isinstance(pipeline.model, Bpe) else 0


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
    seed: int = 0,
    chat_template: str | None = None,
) -> "TrainJob | DictionaryJob":
    if dictionary_for is None:
        return TrainJob(
            options,
            like=like,
            extending=extend,
            pruning=prune,
            max_words=max_words,
            jobs=jobs,
            progress=progress,
            seed=seed,
            chat_template=chat_template,
        )
    from tokcli.jobs.train.dictionary import DictionaryJob

    if any(other is not None for other in (like, extend, prune, max_words)):
        raise UsageError("--dictionary-for does not go with --like, --extend, --prune or --max-words; leave them out")
    if chat_template is not None:
        raise UsageError("a dictionary has no chat template; leave out --chat-template")
    return DictionaryJob(options, dictionary_for, jobs, progress)
