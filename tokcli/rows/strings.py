"""Encoding strings that are in memory. A large batch goes in blocks to the threads that jobs use.

A call is given texts or pairs, each of them a string or a list of words.
"""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise
from typing import Any, Generic, NamedTuple, TypeVar

from tokcli.core.errors import UsageError, quote
from tokcli.engine.aligner import Aligned, Aligner, AlignerPlan
from tokcli.engine.encoder import Encoded, Encoder, EncoderPlan, warn_of_dropped
from tokcli.engine.kernels.blocks import join_texts, pack, total_length, unpack, utf8
from tokcli.engine.kernels.rows import Rows, RowTemplate
from tokcli.engine.kernels.windows import apply_template
from tokcli.engine.models.bpe import Dropout
from tokcli.engine.pipeline.pipeline import Pipeline

Result = TypeVar("Result")
Worker = TypeVar("Worker")

_BLOCK = 1 << 18  # characters; a block, its words and its ids then stay in the processor's cache


class Examples(NamedTuple):
    """The input of one call, flattened to a list of strings, with what is needed to regroup them."""

    strings: list[str]  # Each is encoded by itself.
    characters: int
    sizes: bytes = b""  # This counts the texts of each example, and is empty if each has one.
    word_counts: list[int] | None = None  # This counts the strings of each text, if texts are lists of words.

    @classmethod
    def of(cls, items: Iterable[Any], is_split_into_words: bool = False, *, is_strict: bool = False) -> "Examples":
        """With `is_strict`, a single text may not stand in a list of its own, as in HF."""
        if isinstance(items, str):
            raise UsageError("a batch is a list of texts, not one text; put it in a list")
        listed = list(items)
        if is_split_into_words:
            return cls._of_words(listed)
        if (characters := total_length(listed)) is not None:
            return cls(listed, characters)
        texts, sizes = cls._ungrouped(listed, [isinstance(item, tuple | list) for item in listed], is_strict)
        return cls.of_strings(texts)._replace(sizes=sizes)

    @classmethod
    def of_strings(cls, strings: list[Any]) -> "Examples":
        if (characters := total_length(strings)) is None:
            raise UsageError(f"expected a string, found {quote(next(s for s in strings if not isinstance(s, str)))}")
        return cls(strings, characters)

    @staticmethod
    def _ungrouped(items: list[Any], is_group: list[bool], is_strict: bool) -> tuple[list[Any], bytes]:
        groups = [item if is_so else (item,) for item, is_so in zip(items, is_group, strict=True)]
        sizes = list(map(len, groups))
        if not set(sizes) <= {1, 2} or (is_strict and sizes.count(2) < sum(is_group)):
            raise UsageError(
                "each item of a batch is a text or a pair of texts; for words, add is_split_into_words=True"
            )
        return list(chain.from_iterable(groups)), bytes(sizes) if 2 in sizes else b""

    @classmethod
    def _of_words(cls, items: list[Any]) -> "Examples":
        is_pair = [
            isinstance(item, tuple | list) and bool(item) and isinstance(item[0], tuple | list) for item in items
        ]
        texts, sizes = cls._ungrouped(items, is_pair, True)
        for text in texts:
            if not isinstance(text, tuple | list):
                raise UsageError(f"expected a list of words, found {quote(text)}; or leave out is_split_into_words")
        return cls.of_strings(list(chain.from_iterable(texts)))._replace(sizes=sizes, word_counts=list(map(len, texts)))

    def by_text(self, encoded: Encoded) -> Encoded:
        """Make one row of the rows of each text's words."""
        if self.word_counts is None:
            return encoded
        ends = map((0, *unpack(encoded.rows.ends)).__getitem__, accumulate(self.word_counts))
        return encoded._replace(rows=encoded.rows._replace(ends=pack(ends)))

    def aligned_by_text(self, aligned: Aligned) -> Aligned:
        """As in HF, a token's word id is its word's place in the list, and its offsets count within that word."""
        if self.word_counts is None:
            return aligned
        import numpy as np

        counts = np.array(self.word_counts, np.int64)
        starts = np.cumsum(counts) - counts
        places = np.arange(len(self.strings)) - np.repeat(starts, counts)
        lengths = np.diff(np.frombuffer(aligned.encoded.rows.ends, np.uint32).astype(np.int64), prepend=0)
        is_plain = (b"\0" not in aligned.is_plain[at : at + count] for at, count in zip(starts, counts, strict=True))
        return aligned._replace(
            encoded=self.by_text(aligned.encoded),
            word_ids=np.repeat(places, lengths).astype(np.uint32).tobytes(),
            is_plain=bytes(is_plain),
        )


class Pool(Generic[Worker]):
    """Keeps the encoders that no thread is using. One that fails is not given back."""

    def __init__(self, make: Callable[[], Worker]) -> None:
        self._make = make
        self._idle: list[Worker] = []
        self.give_back = self._idle.append

    def take(self) -> Worker:
        try:
            return self._idle.pop()
        except IndexError:
            return self._make()


class TextEncoder:
    """Encodes strings with a pipeline's tables, which it builds on first use. Threads can share it."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.encoders: Pool[Encoder] = Pool(lambda: self.plan.new_encoder())
        self.aligners: Pool[Aligner] = Pool(lambda: self._aligner_plan.new_aligner())
        self.untrimmed_aligners: Pool[Aligner] = Pool(lambda: self._untrimmed_plan.new_aligner())

    @cached_property
    def plan(self) -> EncoderPlan:
        return EncoderPlan(self.pipeline)

    def encode_text(self, text: str) -> list[int]:
        data = utf8(text)
        encoder = self.encoders.take()
        ids, dropped = encoder.encode_text(data)
        self.encoders.give_back(encoder)
        if dropped:
            warn_of_dropped(dropped)
        return ids

    def rows(
        self, examples: Examples, template: RowTemplate, dropout: Dropout | None = None, jobs: int | None = None
    ) -> Iterator[Rows]:
        """Yield the rows of single texts, each in its template, a block at a time."""
        dropped = 0
        for encoded in self._map(partial(_encode_block, self._encoders_for(dropout), template), examples, jobs):
            dropped += encoded.dropped
            yield encoded.rows
        if dropped:
            warn_of_dropped(dropped)

    def encode(self, examples: Examples, dropout: Dropout | None = None, jobs: int | None = None) -> Encoded:
        """Return a row for each text, with no template. The caller warns of dropped characters."""
        blocks = self._map(partial(_encode_block, self._encoders_for(dropout), None), examples, jobs)
        return examples.by_text(Encoded.joined(list(blocks)))

    def align(self, examples: Examples, dropout: Dropout | None = None, jobs: int | None = None) -> Aligned:
        """This is `encode`, with offsets and word ids."""
        pool = Pool(partial(self._dropout_aligner_plan.new_aligner, dropout)) if dropout else self.aligners
        return examples.aligned_by_text(Aligned.joined(list(self._map(partial(_align_block, pool), examples, jobs))))

    @cached_property
    def _dropout_plan(self) -> EncoderPlan:
        return EncoderPlan(self.pipeline, for_dropout=True)

    @cached_property
    def _aligner_plan(self) -> AlignerPlan:
        return AlignerPlan(self.plan)

    @cached_property
    def _untrimmed_plan(self) -> AlignerPlan:
        return AlignerPlan(self.plan, trims=False) if self.pipeline.template.trims else self._aligner_plan

    @cached_property
    def _dropout_aligner_plan(self) -> AlignerPlan:
        return AlignerPlan(self._dropout_plan)

    def _encoders_for(self, dropout: Dropout | None) -> Pool[Encoder]:
        return Pool(partial(self._dropout_plan.new_encoder, dropout)) if dropout else self.encoders

    def _map(self, work: Callable[[list[str], int], Result], examples: Examples, jobs: int | None) -> Iterable[Result]:
        """Run `work` on each block of the strings, of which there is at least one, and give the results in order."""
        if jobs is not None and not (isinstance(jobs, int) and jobs >= 1):
            raise UsageError(f"jobs cannot be {quote(jobs)}; give 1 or more")
        if examples.characters <= _BLOCK:
            return [work(examples.strings, 0)]
        from tokcli.execution.threads import map_on_threads, worker_count

        def on_block(block: slice) -> Result:
            return work(examples.strings[block], block.start)

        blocks = _blocks(examples.strings)
        # Threads would only take turns at a pipeline that runs in Python.
        threads = min(worker_count(jobs or _default_jobs()), len(blocks)) if self.plan.is_compiled else 1
        return map_on_threads(lambda: on_block, ([block] for block in blocks), threads)


def _encode_block(pool: Pool[Encoder], template: RowTemplate | None, texts: list[str], first_number: int) -> Encoded:
    encoder = pool.take()
    encoded = encoder.encode(join_texts(texts), first_number)
    pool.give_back(encoder)
    return encoded._replace(rows=apply_template(encoded.rows, template)) if template else encoded


def _align_block(pool: Pool[Aligner], texts: list[str], first_number: int) -> Aligned:
    aligner = pool.take()
    aligned = aligner.align(join_texts(texts), first_number)
    pool.give_back(aligner)
    return aligned


def _blocks(texts: list[str]) -> list[slice]:
    ends, cuts = list(accumulate(map(len, texts), initial=0)), [0]
    while cuts[-1] < len(texts):
        cuts.append(min(bisect_left(ends, ends[cuts[-1]] + _BLOCK), len(texts)))
    return [slice(start, stop) for start, stop in pairwise(cuts)]


def _default_jobs() -> int | None:
    """A worker of a DataLoader or a pool shares the cores with its siblings, so it keeps to one."""
    multiprocessing = sys.modules.get("multiprocessing")
    return 1 if multiprocessing and multiprocessing.current_process().daemon else None
