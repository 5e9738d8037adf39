"""The report that `inspect` shows, as plain data. `--json` prints it as it is."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import chain

from tokcli.analysis import quality
from tokcli.analysis import vocabulary as segments
from tokcli.analysis.chat_lengths import ChatLengths, ChatLengthsTask
from tokcli.analysis.chat_setup import ChatSetup
from tokcli.analysis.measure import CorpusSum, Measured, MeasureTask
from tokcli.analysis.profile import compare, outline, profile
from tokcli.analysis.quality import Sweep, require_parallel
from tokcli.analysis.tally import Tally, TextCounts, figures, pooled, ratio
from tokcli.analysis.vocabulary import Vocabulary
from tokcli.core.errors import InputError, UsageError, allowing_lossy, flag, logging_warnings, note
from tokcli.core.progress import Progress
from tokcli.corpus.blocks import Totals
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source, total_size
from tokcli.engine.encoder import EncoderPlan
from tokcli.engine.kernels.blocks import utf8
from tokcli.engine.kernels.rows import RowTemplate
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.spec import Json
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor
from tokcli.formats.registry import kind_of
from tokcli.rows.chat.conversation import Conversation, Preference
from tokcli.rows.chat.encoder import ChatEncoder, ChatOptions
from tokcli.rows.chat.layouts import Example, parse_example
from tokcli.rows.chat.task import ChatTask
from tokcli.rows.fit import Rule
from tokcli.rows.strings import TextEncoder
from tokcli.rows.tasks import safe_boundaries

VERSION = 1
ALL_CORPORA = "all corpora"


@contextmanager
def as_findings() -> Iterator[None]:
    """What a job that makes data would warn of is, for `inspect`, a note in the report."""
    with logging_warnings(is_shown=False) as remarks, allowing_lossy(True):
        yield
    for message in (*remarks.warnings, *remarks.notes):
        note(message)


class Subject:
    """One tokenizer, and its part of the report."""

    def __init__(self, name: str, pipeline: Pipeline, template: str | None = None, allowed: Sequence[str] = ()) -> None:
        """`template` takes the place of its own chat template, and messages may spell the `allowed` tokens."""
        self.allowed = allowed
        self.template, self.chat = template, ChatSetup(pipeline, template)
        self.name, self.pipeline, self.vocabulary = name, pipeline, Vocabulary(pipeline)
        self.data: Json = outline(name, pipeline) | {"corpora": []}
        self.sweep: Sweep | None = None
        self.sizes: Sequence[int] = ()

    @cached_property
    def plan(self) -> EncoderPlan:
        return EncoderPlan(self.pipeline)

    def add_text(self, text: str, *, add_special: bool, explain: bool) -> None:
        utf8(text)
        try:
            shown = segments.tokenized(self.vocabulary, self.plan.new_encoder(), text, add_special=add_special)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        self._add(shown, explain)

    def add_conversation(self, record: str, options: ChatOptions, *, explain: bool) -> None:
        encoder = ChatEncoder(TextEncoder(self.pipeline), self.template, self.allowed)
        content = parse_example(utf8(record), options.variables, encoder.templated).content
        for side in content if isinstance(content, Preference) else [content]:
            is_question = isinstance(side, Conversation) and not side.has_answer
            for row in encoder.encodings(Example(side), options._replace(add_generation_prompt=is_question)):
                self._add(segments.conversation(self.vocabulary, row.text, row.ids, row.labels), explain)

    def _add(self, shown: Json, explain: bool) -> None:
        more = segments.explanation(self.vocabulary, shown["text"]) if explain else {}
        self.data.setdefault("texts", []).append(shown | more)

    def figures(self, name: str, text: TextCounts, tally: Tally) -> Json:
        found = figures(name, text, tally, self.vocabulary)
        if self.sweep:
            totals = self.sweep.tokens(tally.uses_by_id(), self.sizes)
            found["sweep"] = [
                {"vocab_size": size, "tokens": tokens, "bytes_per_token": ratio(text.bytes, tokens)}
                for size, tokens in zip(self.sizes, totals, strict=True)
            ]
        return found


class Inspection:
    """Builds the report on some tokenizers, one section at a time."""

    def __init__(self, subjects: list[Subject], extras: Collection[str] = ()) -> None:
        """`extras` are the flags of the figures that have to be asked for."""
        self.subjects, self._extras = subjects, extras
        self.report: Json = {
            "version": VERSION,
            "tokenizers": [subject.data for subject in subjects],
            "comparisons": [],
        }

    def add_profiles(self) -> None:
        """Add the profile of each tokenizer, and how each later one compares with the first."""
        for subject in self.subjects:
            subject.data |= profile(subject.vocabulary, subject.plan) | {"chat": subject.chat.report}
        first, *others = self.subjects
        for other in others:
            names = {"first": first.name, "second": other.name}
            found = compare(first.vocabulary, other.vocabulary, first.chat.differences(other.chat))
            self.report["comparisons"].append(names | found)

    def add_vocabulary_extras(self) -> None:
        for subject in self.subjects:
            if "waste" in self._extras:
                subject.data["waste"] = quality.waste(subject.vocabulary, None)
            if "formats" in self._extras:
                subject.data |= quality.conversions(subject.pipeline)

    def plan_sweep(self, sizes: Sequence[int]) -> None:
        others = [subject for subject in self.subjects if not isinstance(subject.pipeline.model, Bpe)]
        if len(others) == len(self.subjects):
            raise UsageError(
                f"{flag('--sizes') if sizes else flag('--sweep', True)} needs the merges of a tokenizer.json's BPE, "
                f"not {kind_of(others[0].pipeline.model)}; train each size, and compare those"
            )
        for subject in self.subjects:
            if subject in others:
                note(f"{subject.name} has no merge order, and is left out of the sweep")
                continue
            sweep = subject.sweep = Sweep(subject.pipeline)
            subject.sizes = [size for size in sorted(set(sizes)) if sweep.smallest <= size <= sweep.largest]
            if len(subject.sizes) < len(set(sizes)):
                limits = f"{subject.name} can be swept only from {sweep.smallest:,} to {sweep.largest:,} tokens"
                if not subject.sizes:
                    raise UsageError(f"{limits}; give {flag('--sizes')} in that range")
                note(f"{limits}; the other sizes are left out")
            subject.sizes = subject.sizes or sweep.usual_sizes()
            subject.data["sweep_is_exact"] = sweep.is_exact

    def sample(self, *, has_chats: bool) -> Json:
        """Return the report with a corpus of no text, which has the name of every figure."""
        if has_chats:
            chats = [{"name": "", **ChatLengths().figures()}]
            return self.report | {"tokenizers": [subject.data | {"chats": chats} for subject in self.subjects]}
        tokenizers = []
        for subject in self.subjects:
            blank = figures("", TextCounts(), Tally(), subject.vocabulary)
            more = {"all_corpora": blank, "waste": {"partial_tokens": 0, "unused_tokens": 0, "rare_tokens": 0}}
            corpus = blank | {"bigram_bits_per_byte": None}
            tokenizers.append(subject.data | {"corpora": [corpus], "gini": None, "worst_ratio": None} | more)
        return self.report | {"tokenizers": tokenizers}

    def add_corpora(
        self, corpora: list[tuple[str, list[Source]]], options: ReadOptions, jobs: int | None, progress: Progress
    ) -> None:
        measured = self._measure([sources for _, sources in corpora], options, jobs, progress)
        for (name, _), corpus in zip(corpora, measured, strict=True):
            if not corpus.text.bytes:
                raise InputError(f"{name}: there is no text to measure; give a corpus that is not empty")
            for subject, found in zip(self.subjects, self._ranked(name, corpus), strict=True):
                subject.data["corpora"].append(found)
                found["parity"] = ratio(found["tokens"], subject.data["corpora"][0]["tokens"])
        if "parallel" in self._extras:
            sizes = {name: corpus.text.bytes for (name, _), corpus in zip(corpora, measured, strict=True)}
            require_parallel(sizes, note)
        if len(corpora) > 1:
            for subject, found in zip(self.subjects, self._ranked(ALL_CORPORA, self._pooled(measured)), strict=True):
                subject.data["all_corpora"] = found
        for at, subject in enumerate(self.subjects):
            self._add_corpus_extras(subject, [corpus.tallies[at] for corpus in measured])

    def add_chats(
        self,
        corpora: list[tuple[str, list[Source]]],
        options: ReadOptions,
        chat: ChatOptions,
        jobs: int | None,
        progress: Progress,
    ) -> None:
        """Give each tokenizer's part of the report its "chats", in one pass over each corpus."""
        subjects, skips, bare = self.subjects, options.errors == "skip", Rule(RowTemplate([], []))
        task = ChatLengthsTask(
            [
                ChatTask(
                    one.pipeline,
                    bare,
                    chat,
                    chat_template=one.template,
                    tools=None,
                    skips=skips,
                    allow_special=one.allowed,
                )
                for one in subjects
            ]
        )
        reader = Reader(options.in_blocks_of(task.block_size))
        meter = Meter(progress, "encoding", total_size([source for _, sources in corpora for source in sources]))
        for name, sources in corpora:
            sums = [ChatLengths() for _ in subjects]
            with (
                as_findings(),
                closing(LocalExecutor(jobs, total_size(sources)).map(task, reader.places(sources))) as blocks,
            ):
                for block in blocks:
                    for total, found in zip(sums, block, strict=True):
                        total.add(found)
                    meter.advance(block[0].totals.bytes_read)
                for subject, total in zip(subjects, sums, strict=True):
                    total.totals.losses.warn(prefix=f"{subject.name}: " * (len(subjects) > 1))
                    if not total.lengths:
                        raise InputError(
                            f"{name}: there is no conversation to measure; give a corpus that is not empty"
                        )
                    subject.data.setdefault("chats", []).append({"name": name, **total.figures()})

    def _add_corpus_extras(self, subject: Subject, tallies: list[Tally]) -> None:
        if "waste" in self._extras:
            subject.data["waste"] = quality.waste(subject.vocabulary, pooled(tallies))
        if "parallel" in self._extras:
            subject.data |= quality.fairness(subject.data["corpora"])
        for corpus, tally in zip(subject.data["corpora"], tallies, strict=True) if "bigram" in self._extras else ():
            corpus["bigram_bits_per_byte"] = tally.bigram_bits_per_byte
            if tally.bigram_bits_per_byte is None and subject is self.subjects[0]:
                note(
                    f"{corpus['name']} has too few documents to hold a tenth out for {flag('--bigram', True)}; try "
                    f"{flag('--unit', 'line')}"
                )

    def _measure(
        self, corpora: list[list[Source]], options: ReadOptions, jobs: int | None, progress: Progress
    ) -> list[Measured]:
        """Measure all tokenizers in one pass over the text."""
        plans, pipelines = [one.plan for one in self.subjects], [one.pipeline for one in self.subjects]
        task = MeasureTask(plans, pipelines, "bigram" in self._extras)
        reader = Reader(options.in_blocks_of(task.block_size), safe_boundaries(task.plans, options.errors))
        numbered = ([source._replace(input=number) for source in sources] for number, sources in enumerate(corpora))
        total = total_size([source for sources in corpora for source in sources])
        sums, totals, meter, current = (
            [CorpusSum(task) for _ in corpora],
            Totals(),
            Meter(progress, "encoding", total),
            0,
        )
        with closing(LocalExecutor(jobs, total).map(task, chain.from_iterable(map(reader.places, numbered)))) as blocks:
            for block in blocks:
                if block.corpus != current:
                    sums[current].close()
                sums[current := block.corpus].add(block)
                totals.add(block.totals)
                meter.advance(block.totals.bytes_read)
        totals.losses.warn()
        return [corpus.close() for corpus in sums]

    def _ranked(self, name: str, corpus: Measured) -> list[Json]:
        """Lost text makes a tokenizer look efficient, so only one that keeps it all can be best."""
        rows = [s.figures(name, corpus.text, tally) for s, tally in zip(self.subjects, corpus.tallies, strict=True)]
        fewest = min((row["tokens"] for row in rows if not row["loses_text"]), default=None)
        return [row | {"is_best": not row["loses_text"] and row["tokens"] == fewest} for row in rows]

    def _pooled(self, measured: list[Measured]) -> Measured:
        text = TextCounts()
        for corpus in measured:
            text.add(corpus.text)
        return Measured(text, [pooled([corpus.tallies[at] for corpus in measured]) for at in range(len(self.subjects))])


def is_conversation(text: str) -> bool:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    messages = value.get("messages") or value.get("conversations") if isinstance(value, dict) else value
    return (
        isinstance(messages, list)
        and bool(messages)
        and all(isinstance(m, dict) and m.keys() & {"role", "from"} for m in messages)
    )
