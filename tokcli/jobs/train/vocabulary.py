"""Training a tokenizer: a new one, a larger one, a smaller one, or a dictionary over one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from tokcli.analysis.quality import require_parallel
from tokcli.core.errors import InputError, UsageError, flag, note, plural, require_range
from tokcli.core.progress import Progress, no_progress
from tokcli.corpus.listing import open_sources
from tokcli.corpus.options import ReadOptions
from tokcli.engine.counter import CounterPlan, WordCounter
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.pipeline import ROLES, Pipeline
from tokcli.engine.pipeline.safe_boundaries import find_boundary
from tokcli.engine.pipeline.spec import MAX_ID
from tokcli.engine.pipeline.stages import Stages
from tokcli.engine.text.byte_alphabet import ALPHABET
from tokcli.execution.threads import worker_count
from tokcli.formats.companion import id_map_json
from tokcli.formats.fingerprint import fingerprint
from tokcli.jobs.train import settings as checks
from tokcli.jobs.train.counts import CountedText, Counts, TokenCounts
from tokcli.jobs.train.settings import LearningSettings
from tokcli.jobs.train.training import Result, Training, TrainSummary
from tokcli.storage.urls import shown
from tokcli.training import adapt, fresh, superwords
from tokcli.training.counting import WordRules
from tokcli.training.counts_file import SavedCounts
from tokcli.training.edits import Edits, new_placeholders, with_specials_last
from tokcli.training.goal import (
    NO_LIMIT,
    Language,
    Parity,
    TokenRule,
    TrainingGoal,
    count_tokens,
    keeps_characters_whole,
    script_rule,
)
from tokcli.training.options import DEFAULT_MIN_FREQUENCY, DEFAULT_VOCAB_SIZE
from tokcli.training.recipe import Recipe, make_recipe

# With byte fallback nothing is lost by leaving out the very rarest characters.
_COVERAGE_WITH_FALLBACK = 0.99995
_SOME_LINES = b"One line of text.\n" * 128


def new_training(
    settings: LearningSettings, progress: Progress = no_progress, *, hashes_files: bool = True
) -> Training:
    kind = _Vocabulary if settings.dictionary_for is None else _Dictionary
    return kind(settings, progress, hashes_files=hashes_files)


class _Vocabulary(Training):
    """Counts words, and learns tokens from them."""

    counts: Counts

    def __init__(self, options: LearningSettings, progress: Progress, *, hashes_files: bool) -> None:
        super().__init__(options, progress, hashes_files=hashes_files)
        if len(self._bases) > 1:
            raise UsageError(
                f"{flag('--like')}, {flag('--extend')} and {flag('--prune')} do different things; choose one"
            )
        like, extending, pruning = (
            base and base.as_in_hf for base in map(self._bases.get, ("like", "extend", "prune"))
        )
        for pipeline in filter(None, (like, extending, pruning)):
            adapt.check_ids(pipeline)
        self._base = extending or pruning
        self._extending, self._pruning = bool(extending), bool(pruning)
        self._recipe: Recipe | None = None
        self._start(options, like)
        if self._base:
            allowed = checks.FOR_PRUNING if pruning else checks.FOR_EXTENDING
            options.allow_only(allowed, "to an existing tokenizer, whose pipeline stays as it is; leave it out")
        self._markers: list[str] = []
        if self.chat_template:
            from tokcli.training.chat_markers import missing_markers, require_stop_token

            self._markers = [] if pruning else missing_markers(self.pipeline, self.chat_template)
            self._start(replace(options, special_tokens=(*options.special_tokens, *self._markers)), like)
            require_stop_token(self.pipeline, self.chat_template)
        if extending and not isinstance(extending.model, Bpe | WordPiece | Unigram):
            raise UsageError(
                f"only BPE, WordPiece and Unigram models from tokenizer.json can be extended; use {flag('--like')}"
            )
        self._is_bpe = self._recipe.algorithm == "bpe" if self._recipe else isinstance(self.pipeline.model, Bpe)
        if extending and extending.is_byte_level:
            options.refuse(["character_coverage"], "to a byte-level model, which has a token for every byte")
        is_open = options.superwords is None and options.pattern is None
        self._superword_share = superwords.superword_share(like) if like and is_open else 0
        self._learns_superwords = learns = bool(options.superwords or self._superword_share)
        checks.check_method(
            options, self.pipeline, is_bpe=self._is_bpe, extends=bool(extending), learns_superwords=learns
        )
        is_byte_level = self.pipeline.is_byte_level
        self._rules: list[TokenRule] = [keeps_characters_whole] if options.whole_characters else []
        self._rules += [script_rule(options.script, is_byte_level=is_byte_level)] if options.script else []
        rules = WordRules(
            self.pipeline, options.pattern is not None, self._extending, self._pruning, bool(options.digits)
        )
        size = options.sample_size if learns else 0
        self.counts = Counts(rules, options.max_words, options.jobs, progress, sample_size=size, seed=options.seed)
        self.saved = SavedCounts(self._described())
        self._parallel_sizes: dict[str, int] = {}
        self._parallel = Counts(rules, None, 1, no_progress, sample_size=size and NO_LIMIT)
        # Byte-level tokens can hold line ends. A split with no safe boundary would need all of a file in memory.
        if is_byte_level and find_boundary(rules.plan.stages.before_cache, _SOME_LINES, errors="strict"):
            self.default_unit = "file"
        takes_bytes = is_byte_level or self.pipeline.model.byte_fallback
        self._lacking_for_bytes = None if takes_bytes else "a byte-level or byte-fallback model"

    def _start(self, options: LearningSettings, like: Pipeline | None) -> None:
        if self._base:
            self.pipeline = adapt.with_specials(self._base, options, may_add=self._extending)
        else:
            self._recipe = make_recipe(options, like)
            self.pipeline = self._recipe.skeleton

    def portable_counts(self) -> Counts:
        if self._learns_superwords:
            raise UsageError(
                f"superwords need a sample of the text on this machine; leave out {flag('--ray')} and "
                f"{flag('--save-counts')}, or give {flag('--superwords', '0')}"
            )
        return self.counts

    def counting(self, language: str | None) -> AbstractContextManager[None]:
        if language is not None and (not self._is_bpe or self._pruning):
            raise UsageError(
                f"{flag('--parity')} chooses the merges of BPE; leave it out with other models and with "
                f"{flag('--prune')}"
            )
        if len(self.counts.unassigned.counter.table) if language else self.counts.languages:
            raise UsageError(
                f"with {flag('--parity')}, all text has to belong to a language; give it for every input, or for none"
            )
        if language is not None:
            self.record.language = [*self.counts.languages, language].index(language) + 1
            if language not in self.counts.languages:
                self._count_parallel_text(language)
        return self.counts.of_language(language)

    def _count_parallel_text(self, language: str) -> None:
        """Read a language's side with the default input flags, since those of the corpus are for other files."""
        counts, options, before = self._parallel, ReadOptions(), self._parallel.bytes_read
        found = open_sources([language], [], options)
        with (
            counts.of_language(language),
            self.record.reading(found, options, [{"parallel": True}] * len(found)) as sources,
        ):
            counts.warn_of_losses(counts.add_weighted([(source, 1) for source in sources], options))
            if not len(counts.counter.table):
                raise InputError(f"{shown(language)} has no text; give this language's side of a parallel text")
        self._parallel_sizes[language] = counts.bytes_read - before

    def check_languages(self, has_languages: bool) -> None:
        if not has_languages:
            self.settings.refuse(
                ["global_merges", "parity_window"], f"without {flag('--parity')}; add that, or leave it out"
            )
        require_parallel(self._parallel_sizes)

    def _described(self) -> dict[str, Any]:
        """Return all that decides which words are counted.

        Saved counts hold it, so its form belongs to their format.
        """
        pipeline, segmenter = self.pipeline, self.pipeline.definition.segmenter
        tokens = sorted(list(token) for token in pipeline.added.values())
        rule = "extending" if self._extending else "own pattern" if self.settings.pattern is not None else "usual"
        if self._pruning:  # its vocabulary decides where words are cut
            rule = f"pruning {fingerprint(pipeline)['sha256']}"
        return {
            "normalizer": pipeline.components["normalizer"],
            "pre_tokenizer": pipeline.components["pre_tokenizer"],
            "special_tokens": tokens,
            "language": segmenter and vars(segmenter)["lang"],
            "purpose": rule,
        }

    def target_size(self, vocab_size: int | None, add: int | None) -> int:
        if self._extending and (add is None) == (vocab_size is None):
            raise UsageError(
                f"{flag('--extend')} needs to know how many tokens to add; give either {flag('--add')} or "
                f"{flag('--vocab-size')}"
            )
        if add is not None and not self._extending:
            raise UsageError(
                f"{flag('--add')} goes with {flag('--extend')}; for a new vocabulary, give {flag('--vocab-size')}"
            )
        size = (self._base or self.pipeline).vocab_size + add if add else vocab_size or DEFAULT_VOCAB_SIZE
        least = max(self._base.vocab_size + 1, self.pipeline.vocab_size) if self._base and self._extending else 1
        require_range("the new size" if add else flag("--vocab-size"), size, least, MAX_ID)
        if self._recipe:
            fresh.check_size(self._recipe, self._goal(size))
        checks.check_room(self.settings, self.pipeline, size, extends=self._extending)
        if self._pruning:
            adapt.essential_ids(self.pipeline, self._goal(size))
        return size

    def _learn(self, size: int) -> Result:
        self.check_languages(bool(self.counts.languages))
        self.counts.drop_rarest()
        if dropped := self.counts.dropped_words:
            times = plural(self.counts.dropped_count // self.counts.scale, "occurrence")
            note(f"{flag('--max-words')} dropped {plural(dropped, 'rare word')}, with {times} in all")
        try:
            result = self._train(size)
        except OverflowError as error:
            raise InputError(f"cannot train on {error}; bound them with {flag('--max-words')}") from None
        reached = result.pipeline.vocab_size
        if reached < size and not (self._recipe and self._recipe.algorithm == "char" and size == DEFAULT_VOCAB_SIZE):
            remedy = "add text" + (
                f" or lower {flag('--min-frequency')}" if self._goal(size).min_count > self.counts.scale else ""
            )
            remedy += f", or check that the text is in that {flag('--script')}" * bool(self.settings.script)
            remedy += f" or raise {flag('--max-token-length')}" * bool(self.settings.max_token_length)
            note(f"The corpus is too small for {size:,} tokens, so the vocabulary has {reached:,}; {remedy}")
        return result

    def _train(self, size: int) -> Result:
        options, learned = self.settings, size - (self.settings.reserve or 0)
        if self._pruning:
            definition, new_ids = adapt.prune(self.pipeline, self._goal(size))
            pipeline = Edits(chat_template=self.chat_template).apply(Pipeline(definition))
            return Result(pipeline, None, {}, new_ids, id_map_json("old_to_new", new_ids))
        merges = max(learned - self.pipeline.vocab_size - len(ALPHABET), 0)
        later = options.superwords or round(self._superword_share * merges)
        goal = self._on_words(replace(self._goal(learned - later), placeholders=size - learned))
        trained = fresh.train_fresh(self._recipe, goal) if self._recipe else adapt.extend(self.pipeline, goal)
        pipeline, added = Pipeline(replace(self.pipeline.definition, model=trained.model)), None
        if self._learns_superwords:
            first = superwords.with_superword_split(pipeline, options.digits)
            trained = superwords.learn_superwords(first, self._on_chunks(self._goal(learned), first))
            pipeline = Pipeline(replace(first.definition, model=trained.model))
            added = pipeline.vocab_size - first.vocab_size
        if options.specials_last:
            pipeline = Pipeline(with_specials_last(pipeline))
        placeholders = new_placeholders(pipeline, options.reserve or 0)
        pipeline = Edits(special_tokens=tuple(placeholders), chat_template=self.chat_template).apply(pipeline)
        template = self.chat_template or (self._recipe and pipeline.definition.settings.get("chat_template"))
        if isinstance(template, str):
            from tokcli.training.chat_markers import with_stops

            pipeline = with_stops(pipeline, template, self._markers)
        old_ids = adapt.replaced_ids(self._base, pipeline) if self._base else {}
        id_map = id_map_json("new_to_old", old_ids) if self._base else None
        return Result(pipeline, trained.tokens, old_ids, {}, id_map, added)

    def _goal(self, size: int) -> TrainingGoal:
        options = self.settings
        min_frequency = options.min_frequency
        if min_frequency is None:
            min_frequency = 0 if self._recipe and self._recipe.algorithm == "char" else DEFAULT_MIN_FREQUENCY
        coverage = options.character_coverage or (_COVERAGE_WITH_FALLBACK if self.pipeline.model.byte_fallback else 1.0)
        min_count = min_frequency * self.counts.scale
        kept = self.weights.needed_ids if self.weights else frozenset()
        limits = min_count, options.max_token_length, coverage
        return TrainingGoal(self.counts.counter, size, *limits, self.progress, self._rules, kept=kept)

    def _on_words(self, goal: TrainingGoal) -> TrainingGoal:
        if not self.counts.languages:
            return goal
        # Only the alphabet and the global merges need the counts of all languages together.
        needs_all = self.settings.global_merges or self._extending or not self.pipeline.is_byte_level
        parity = self._parity(lambda text, _: text.counter, self.settings.global_merges or 0)
        return replace(goal, counter=self._all_words() if needs_all else goal.counter, parity=parity)

    def _on_chunks(self, goal: TrainingGoal, first: Pipeline) -> TrainingGoal:
        """`first` has the merges of the first stage, and the split of the second."""
        plan = CounterPlan(Stages(first.steps[:-1], first.steps[-1:]))  # Chunks are counted before they are spelled.
        finder = partial(find_boundary, plan.stages.before_cache, errors="bytes")

        def chunks_of(text: CountedText, scale: int) -> WordCounter:
            counter = WordCounter(plan)
            for documents, weight in text.sample.blocks(finder) if text.sample else ():
                counter.count(documents, int(weight * scale))
            return counter

        if not self.counts.languages:
            return replace(goal, counter=chunks_of(self.counts.unassigned, self.counts.scale))
        done = _merge_count(first) - _merge_count(self.pipeline)
        parity = self._parity(chunks_of, max((self.settings.global_merges or 0) - done, 0))
        together = [language.training for language in parity.languages if parity.global_merges]
        return replace(goal, counter=WordCounter.joined(plan, together), parity=parity)

    def _parity(self, counter_of: Callable[[CountedText, int], WordCounter], global_merges: int) -> Parity:
        languages = [
            Language(counter_of(text, self.counts.scale), counter_of(self._parallel.languages[name], 1))
            for name, text in self.counts.languages.items()
        ]
        return Parity(languages, global_merges, self.settings.parity_window, worker_count(self.settings.jobs))

    def summarize(self, summary: TrainSummary, result: Result, *, measures: bool) -> None:
        summary.distinct_words = self.counts.distinct_words
        summary.superwords, summary.sampled_bytes = result.superwords, self.counts.sampled_bytes
        if result.new_to_old:
            learned = [id_ for id_ in result.new_to_old if id_ not in result.pipeline.added]
            summary.new_ascii_tokens = sum(text.isascii() for text in result.pipeline.token_bytes(learned).values())
        if self._base and result.old_to_new:
            ids = {role: id_ for role in ROLES if (id_ := self._base.role_id(role)) is not None}
            summary.moved_roles = {
                role: (id_, new) for role, id_ in ids.items() if (new := result.old_to_new[id_]) != id_
            }
        if measures:
            self._measure(summary, result)

    def _measure(self, summary: TrainSummary, result: Result) -> None:
        counts = self.counts
        if summary.sampled_bytes:
            summary.bytes_per_token = counts.weighted_sample_bytes / result.tokens if result.tokens else None
            return
        is_known = result.tokens and (result.pipeline.model.unk_id is None or result.superwords is not None)
        tokens, unknown = (result.tokens or 0, 0) if is_known else self._tokens_with(result.pipeline)
        summary.tokens, summary.unknown_share = tokens // counts.scale, unknown / max(tokens, 1)
        if tokens and not counts.dropped_words:
            summary.bytes_per_token = counts.weighted_bytes / tokens
        # The counted words do not show what superwords save.
        if self._base and not superwords.count_superwords(self._base):
            summary.tokens_before = self._tokens_with(self._base)[0] // counts.scale

    def _tokens_with(self, pipeline: Pipeline) -> tuple[int, int]:
        """Return how many tokens the counted text takes, and how many are unknown, at the scale of the counts."""
        uses, unk_id = count_tokens(self._all_words(), pipeline.model), pipeline.model.unk_id
        return sum(uses), 0 if unk_id is None else uses[unk_id]

    def _all_words(self) -> WordCounter:
        counters = [text.counter for text in self.counts.languages.values()]
        return WordCounter.joined(self.counts.rules.plan, counters) if counters else self.counts.counter


def _merge_count(pipeline: Pipeline) -> int:
    return len(pipeline.model.merge_ids) // 3 if isinstance(pipeline.model, Bpe) else 0


class _Dictionary(Training):
    """Counts the tokens that a tokenizer gives for one language's text, and numbers them."""

    counts: TokenCounts

    def __init__(self, options: LearningSettings, progress: Progress, *, hashes_files: bool) -> None:
        super().__init__(options, progress, hashes_files=hashes_files)
        if len(self._bases) > 1 or options.max_words is not None:
            raise UsageError(
                f"{flag('--dictionary-for')} does not go with {flag('--like')}, {flag('--extend')}, {flag('--prune')} "
                f"or {flag('--max-words')}; leave them out"
            )
        if self.chat_template is not None:
            raise UsageError(f"a dictionary has no chat template; leave out {flag('--chat-template')}")
        options.allow_only(
            ("min_frequency", "special_tokens", "lang"),
            "to a dictionary, whose tokens are the tokenizer's; leave it out",
        )
        self._base = self._bases["dictionary_for"]
        adapt.check_ids(self._base)
        specials = fresh.special_tokens(options.special_tokens, MAX_ID)
        self.pipeline = Pipeline(fresh.make_dictionary(self._base, {}, specials, MAX_ID, 1))
        self.counts = TokenCounts(self._base, options.jobs, progress)
        self._lacking_for_bytes = None if self._base.carries_bytes else "a tokenizer with a token for every byte"

    def target_size(self, vocab_size: int | None, add: int | None) -> int:
        if add is not None:
            raise UsageError(
                f"{flag('--add')} goes with {flag('--extend')}; for a dictionary, give {flag('--vocab-size')}"
            )
        fresh.special_tokens(self.settings.special_tokens, vocab_size or DEFAULT_VOCAB_SIZE)
        return vocab_size or DEFAULT_VOCAB_SIZE

    def portable_counts(self) -> Counts:
        raise UsageError(
            f"{flag('--dictionary-for')} counts tokens in their order; leave out {flag('--ray')} and "
            f"{flag('--save-counts')}"
        )

    def counting(self, language: str | None) -> AbstractContextManager[None]:
        if language is not None:
            raise UsageError(f"a dictionary has one language; leave out {flag('--parity')}")
        return nullcontext()

    def _learn(self, size: int) -> Result:
        specials, least = fresh.special_tokens(self.settings.special_tokens, size), self.settings.min_frequency
        definition = fresh.make_dictionary(self._base, self.counts.by_id, specials, size, 1 if least is None else least)
        return Result(Pipeline(definition), None, {}, {})

    def summarize(self, summary: TrainSummary, result: Result, *, measures: bool) -> None:
        counts, base, known = self.counts.by_id, self._base, result.pipeline.model.vocab
        unknown = (id_ for id_ in counts if id_ == base.model.unk_id or base.tokens[id_] not in known)
        summary.unknown_share = sum(counts[id_] for id_ in unknown) / sum(counts.values())
