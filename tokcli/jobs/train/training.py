"""One training, from its settings to its result. The command and the Trainer both drive it."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from tokcli.core.errors import InputError, UsageError, flag
from tokcli.core.progress import Progress
from tokcli.corpus.blocks import Block, Origin, ParsedBlock, Place, Stream, Totals, blocks_in
from tokcli.corpus.checksums import InputChecksums
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source, relative_paths, total_size
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.kernels.rows import Column, Kind
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.execution.meter import Meter
from tokcli.execution.threads import map_on_threads, worker_count
from tokcli.formats.fingerprint import fingerprint
from tokcli.formats.saving import ModelFiles
from tokcli.formats.weights import Weights, open_weights
from tokcli.jobs.running import Summary
from tokcli.jobs.settings import chat_template_in, load_tokenizer, tokenizer_name
from tokcli.jobs.train.counts import Counts, TokenCounts
from tokcli.jobs.train.settings import LearningSettings
from tokcli.rows.mixing.intake import Intake
from tokcli.rows.mixing.mixture import Mixture, Portion
from tokcli.rows.mixing.numbering import as_tables
from tokcli.rows.mixing.quotas import Log, entries_in, quotas_for
from tokcli.rows.table import Table
from tokcli.storage.checksums import new_hash
from tokcli.storage.scratch import Scratch
from tokcli.storage.urls import is_url
from tokcli.training.counts_file import SavedCounts

_BASES = ("like", "extend", "prune", "dictionary_for")
_SCHEMAS = [{"text": Kind.BYTES}]
_PASSAGES_IN_BUDGET, _LEAST_PASSAGE, _MOST_PASSAGE = 1024, 1 << 8, 1 << 12
# The best places to cut, in order: before a line that has text, before a word, and before any character.
_CUTS = tuple(map(re.compile, (rb"\n(?=[ \t]*[^\s/])", rb"\S(?= )", rb"(?![\x80-\xbf])")))


class WeightedSource(NamedTuple):
    """One file of the training corpus, with how much it counts and for which language."""

    source: Source
    weight: float
    sampled: tuple[int, Portion] | None  # The files with the same number share that portion's budget.
    language: str | None = None

    def described(self) -> dict[str, Any]:
        budget = self.sampled and self.sampled[1].budget
        return {"weight": self.weight, "budget": budget and budget.size}


class Result(NamedTuple):
    """The finished tokenizer, and how its ids relate to those of its base."""

    pipeline: Pipeline
    tokens: int | None  # what the counted text takes, if training has found that out
    new_to_old: dict[int, list[int]]  # after extending
    old_to_new: dict[int, int]  # after pruning
    id_map: bytes | None = None  # the file that holds either of those
    superwords: int | None = None  # that were learned. `tokens` are then those of the sample.
    model: ModelFiles | None = None  # with weights that fit


@dataclass(kw_only=True, eq=False)
class TrainSummary(Summary):
    """A figure is None where the job has not worked it out. Those of tokens are weighted."""

    bytes: int
    vocab_size: int | None = None
    distinct_words: int | None = None
    tokens: int | None = None  # that the corpus takes
    tokens_before: int | None = None  # that it took before the tokenizer was extended or pruned
    bytes_per_token: float | None = None
    unknown_share: float | None = None
    superwords: int | None = None  # that were learned
    sampled_bytes: int | None = None  # that they were learned from, if that was not the whole corpus
    new_ascii_tokens: int | None = None  # after extending. These change the ids of English and of code.
    moved_roles: dict[str, tuple[int, int]] | None = None  # after pruning, the old and the new id of each that moved


class Training:
    """Loads what training starts from, and counts sources on this machine. A subclass learns from the counts."""

    pipeline: Pipeline  # as it is before anything is learned
    counts: Counts | TokenCounts
    default_unit = "line"
    _lacking_for_bytes: str | None  # what the tokenizer would have to be, to take bytes that are not UTF-8

    def __init__(self, settings: LearningSettings, progress: Progress, *, hashes_files: bool) -> None:
        self.settings, self.progress = settings, progress
        names = {key: name for key in _BASES if (name := getattr(settings, key)) is not None}
        self.weights: Weights | None = None
        if settings.with_weights and len(names) == 1:  # A subclass refuses several.
            ((key, name),) = names.items()
            self.weights = open_weights(tokenizer_name(name), load_tokenizer)
            self._bases = {key: self.weights.base}
        else:
            self._bases = {
                key: load_tokenizer(name, settings.lang if key == "dictionary_for" else None)
                for key, name in names.items()
            }
        self.chat_template = None if settings.chat_template is None else chat_template_in(settings.chat_template)
        self.saved = SavedCounts(None)
        self.record = TrainingRecord(settings, self._bases, hashes_files=hashes_files)

    def target_size(self, vocab_size: int | None, add: int | None) -> int:
        """Return the size that is asked for, checked as far as it can be before any text is read."""
        raise NotImplementedError

    def check_errors_policy(self, errors: str) -> None:
        if errors == "bytes" and self._lacking_for_bytes:
            raise UsageError(f"{flag('--errors', 'bytes')} needs {self._lacking_for_bytes}; use replace or skip")

    def check_languages(self, has_languages: bool) -> None:
        """Refuse what is wrong with the languages of parity BPE, or with their absence."""

    def portable_counts(self) -> Counts:
        """Return the counts, if they are all that training needs, so that a file or another machine can take them."""
        raise NotImplementedError

    def counting(self, language: str | None) -> AbstractContextManager[None]:
        """Whatever is counted in this block belongs to the language whose parallel text is at this path."""
        raise NotImplementedError

    def add(self, weighted: Sequence[WeightedSource], options: ReadOptions) -> Totals:
        """The caller warns of the losses."""
        groups: dict[tuple[int, Portion] | None, list[WeightedSource]] = {}
        for one in weighted:
            groups.setdefault(one.sampled, []).append(one)
        for sampled, group in groups.items():
            if sampled:
                _check_sample(sampled[1], group)
        totals = Totals()
        for sampled, group in groups.items():
            weights, portions = [one.weight for one in group], [one.described() for one in group]
            with self.record.reading([one.source for one in group], options, portions) as sources:
                is_sized = not (sampled or any(source.holds_counts() for source in sources))
                self.counts.meter.total = total_size(sources) if is_sized else None
                if sampled:
                    totals.add(self._add_sample(sources, sampled[1], weights[0], options))
                else:
                    totals.add(self.counts.add_weighted(list(zip(sources, weights, strict=True)), options))
        return totals

    def _add_sample(self, sources: Sequence[Source], portion: Portion, weight: float, options: ReadOptions) -> Totals:
        """Draw documents as `encode --budget` draws their ids. They wait in a temporary file, so one reading does."""
        places, totals = _places_to_sample(sources, portion, self.counts.reader(options), options), Totals()
        mixture, workers = Mixture((portion,), seed=self.settings.seed), worker_count(self.settings.jobs)
        meter = Meter(self.progress, "sampling", total_size(sources))

        def metered(blocks: Iterator[Table]) -> Iterator[Table]:
            for block in blocks:
                yield block
                meter.advance(block.totals.bytes_read)

        with Scratch() as file:
            intake = Intake(mixture, _SCHEMAS, file, workers)
            with closing(map_on_threads(lambda: _as_table, places, workers)) as blocks:
                intake.take(metered(blocks))
            totals.losses.update(intake.totals.losses)
            (quota,) = quotas_for(mixture, intake.counts, intake.bands, lambda bands: [entries_in(intake.log, bands)])
            origin = Origin(portion.name, (), sources[0].input, noun="sampled document")
            for times, last_draw in ((quota.whole, None), (int(quota.last_draw is not None), quota.last_draw)):
                if times:
                    documents = _logged_documents(intake.log, last_draw, origin)
                    totals.add(self.counts.add_places([Stream(documents)], weight * times))
        return totals

    def train(self, size: int) -> Result:
        self.saved.require_whole()
        if not self.counts:
            raise InputError("there is no text to train on; give a corpus that is not empty")
        result = self._learn(size)
        if not self.weights:
            return result
        return result._replace(model=self.weights.fitted(result.pipeline, result.new_to_old, result.old_to_new))

    def _learn(self, size: int) -> Result:
        raise NotImplementedError

    def summarize(self, summary: TrainSummary, result: Result, *, measures: bool) -> None:
        """Add the figures that cost nothing, and with `measures` those that may take another pass over the counts."""
        raise NotImplementedError


def _check_sample(portion: Portion, group: Sequence[WeightedSource]) -> None:
    if portion.budget and portion.budget.unit != "bytes":
        raise UsageError(
            f"{portion.name}: there are no tokens before training; give its {flag('--budget')} as text, such as 2GB"
        )
    if any(one.source.holds_counts() for one in group):
        raise UsageError(f"{portion.name} holds word counts, which have no documents to sample; use {flag('--weight')}")
    if len({one.weight for one in group}) > 1:
        raise UsageError(
            f"{portion.name} is sampled as one, so it can have only one weight; give each part a {flag('--budget')}"
        )


def _places_to_sample(
    sources: Sequence[Source], portion: Portion, reader: Reader, options: ReadOptions
) -> Iterator[Place]:
    """A file that is one document is sampled by passages, which keep its blank lines and its indentation."""

    def is_whole(source: Source) -> bool:
        own = source.options or options
        return own.reads_whole_files and not own.holds_records(source.suffix)

    assert portion.budget
    size = min(max(portion.budget.size // _PASSAGES_IN_BUDGET, _LEAST_PASSAGE), _MOST_PASSAGE)
    for are_whole, run in groupby(sources, is_whole):
        places = reader.places([source._replace(input=0) for source in run])
        yield from [Stream(_passages(blocks_in(places), size, portion.name))] if are_whole else places


def _passages(blocks: Iterable[Block], size: int, name: str) -> Iterator[ParsedBlock]:
    """Cut documents into passages of `size` to four times as many bytes, wherever their blocks happen to end."""
    held = b""
    for block in (unparsed.parse() for unparsed in blocks):
        passages = []
        for text in block.documents.texts():
            text, start = held + text, 0
            while len(text) >= (limit := start + 4 * size):
                end = next(match.end() for cut in _CUTS if (match := cut.search(text, start + size, limit)))
                passages.append(text[start:end])
                start = end
            held = text[start:] if block.documents.continues else b""
            passages += [text[start:]] * (start + len(held) < len(text))
        origin = Origin(name, range(1, len(passages) + 1), noun="passage")
        yield ParsedBlock(Documents.of(passages), [origin], block.bytes_read, block.losses)


def _as_table(block: Block) -> Table:
    """Each document's text is a row, in which a byte stands for a token."""
    documents = (parsed := block.parse()).documents
    data, ends, *_ = Documents.of(list(documents.texts())) if documents.terminator_size else documents
    table = Table({"text": Column(Kind.BYTES, data, ends)}, ends, Totals.of(parsed), text_sizes=documents.sizes())
    return table._replace(resumes=documents.resumes, continues=documents.continues)


def _logged_documents(log: Log, last_draw: int | None, origin: Origin) -> Iterator[ParsedBlock]:
    """Yield the documents whose random numbers are at most `last_draw`, or all."""
    number = 1
    for batch in log.batches():
        for block in as_tables(
            batch if last_draw is None else batch.take(batch.entries["draw"] <= last_draw), _SCHEMAS
        ):
            documents = Documents(block.columns["text"].data, block.ends, 0, block.resumes, block.continues)
            lines = range(number, number + block.size)
            yield ParsedBlock(documents, [origin._replace(lines=lines)], block.tokens, Losses())
            number += block.size - block.continues


class TrainingRecord:
    """Collects the settings and the inputs' checksums that go into training.json."""

    def __init__(self, settings: LearningSettings, bases: Mapping[str, Pipeline], *, hashes_files: bool) -> None:
        """`bases` are the tokenizers that training starts from, by their flags."""
        self._settings = settings.chosen() | _chosen(
            {"max_words": settings.max_words, "seed": settings.seed or None}, {}
        )
        self._bases, self.hashes_files = bases, hashes_files
        self._inputs: list[tuple[bool, dict[str, Any]]] = []  # each with whether its name is a path
        self.language: int | None = None  # the number of the language that is being counted, for parity
        self._texts: dict[float, Any] = {}  # by weight, the hash of the texts that were given in memory

    @contextmanager
    def reading(
        self, sources: Sequence[Source], options: ReadOptions, portions: Sequence[Mapping[str, Any]]
    ) -> Iterator[Sequence[Source]]:
        """Give sources that are hashed as they are read, and note them at the end."""
        if not self.hashes_files:
            yield sources
            return
        inputs = InputChecksums(sources, [source.name for source in sources])
        yield inputs.sources
        for source, entry, portion in zip(sources, inputs.entries(), portions, strict=True):
            self.add_file(source, entry, options, portion)

    def add_file(
        self, source: Source, entry: Mapping[str, Any], options: ReadOptions, portion: Mapping[str, Any]
    ) -> None:
        """Note a source with its entry from `InputChecksums`, and with the weight and the budget that it had."""
        own = source.options or options
        reading = _chosen(own.described(), ReadOptions().described())
        if own.holds_records(source.suffix):  # The recipe's unit says nothing about records.
            reading.pop("unit", None)
        named = {"name": os.path.abspath(source.name) if source.path and not is_url(source.name) else source.name}
        chosen = _chosen({**portion, "language": self.language}, {"weight": 1}) | (
            {"reading": reading} if reading else {}
        )
        self._inputs.append((source.path is not None and not source.is_remote, {**entry, **named, **chosen}))

    def hashed(self, texts: Iterable[bytes], weight: float) -> Iterator[bytes]:
        state = self._texts.setdefault(float(weight), new_hash("xxh3"))
        for text in texts:
            state.update(text)
            state.update(b"\xff")  # No text has this byte.
            yield text

    def frozen(self, vocab_size: int, slice_: str | None = None) -> dict[str, Any]:
        """Return the record as it stands, for `formats.saving` to write."""
        names = iter(relative_paths([entry["name"] for is_path, entry in self._inputs if is_path]))
        inputs = [entry | {"name": next(names)} if is_path else entry for is_path, entry in self._inputs]
        for weight, state in self._texts.items():
            inputs.append({"name": "<texts>", "xxh3_128": state.hexdigest(), "weight": weight})
        bases = {name: fingerprint(base) for name, base in self._bases.items()}
        settings = {"vocab_size": vocab_size, **self._settings, **_chosen({"slice": slice_}, {}), **bases}
        return {"settings": settings, "inputs": inputs}


def _chosen(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (defaults.get(name), [], ())}
