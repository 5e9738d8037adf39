"""tokcli encode"""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tokcli.cli import console
from tokcli.cli.encode_options import EncodeOptions
from tokcli.cli.encode_summary import EncodeSummary
from tokcli.cli.shared_options import tokenizer_files
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import open_sources
from tokcli.corpus.sources import Source, total_size
from tokcli.dataset.chunk import streaming
from tokcli.dataset.formats import BINARY_FORMATS, FLAT_FORMATS, width_for
from tokcli.dataset.formatters import NoWriter, new_writer
from tokcli.dataset.target import Target
from tokcli.errors import UsageError
from tokcli.execution.threads import thread_count
from tokcli.jobs.encode.producers import ChatProducer, PairProducer, Producer, TextProducer
from tokcli.kernels.rows import RowTemplate
from tokcli.pipeline.pipeline import Pipeline
from tokcli.progress import Progress
from tokcli.runtime.encoder import dropout_for
from tokcli.storage.output import require_file_name
from tokcli.tasks.encode import Totals, collect, row_template

if TYPE_CHECKING:
    from tokcli.dataset.writing.splits import SplitRouter
    from tokcli.dataset.writing.writer import Written

_PADDED_IDS = 1 << 24


class Encode(EncodeOptions):
    """Turn text into token ids."""

    examples = (
        'echo "Hello world" | tokcli encode',
        "tokcli encode corpus.jsonl -t openai-community/gpt2 --eos -o train.bin",
        "tokcli encode web/ --format npy --eos --shard-tokens 100000000 -o shards/",
        "tokcli encode chats.jsonl --chat -t Qwen/Qwen2.5-7B-Instruct -o sft.jsonl",
        "tokcli encode web/ --format bin --eos --ray auto --resume -o shards/",
        "tokcli encode book.txt --count",
    )

    def run(self) -> None:
        format_ = self.checked_format()
        options = self._read_options(format_)
        sources = self._sources(options)
        others = [self.chat_template, self.tools, self.target_dictionary, *tokenizer_files(self.target_tokenizer or "")]
        protected = [*self.tokenizer_files, *filter(None, others if self.is_chat or self.has_pairs else ())]
        console.refuse_to_overwrite(self.output, sources, protected)
        self.check_division(sources)
        if self.slice is not None:
            from tokcli.corpus.slices import Slice, slice_of

            sources = slice_of(sources, options, Slice.parse(self.slice), are_pairs=bool(self.target))
        pipeline = self._checked(self.load(literal_special=self.literal_special and not self.is_chat))
        width = width_for(self.dtype, pipeline.vocab_size, format_) if format_ in BINARY_FORMATS or self.dtype else 0
        if self.seed and self.dropout is None and not (self.val_fraction or dropout_for(pipeline, None, 0)):
            raise UsageError("--seed is for --dropout or --val-fraction; give one of them")
        if self.dtype and format_ not in BINARY_FORMATS:
            raise UsageError("--dtype is for binary output; add --format bin, or write to a .bin file")
        producer = self._producer(pipeline, options, format_, width)

        total, written = total_size(sources), None
        shows_bars = not self.quiet and not (console.is_stdout(self.output) and os.isatty(1) and not self.count)
        with console.progress_bars(wanted=shows_bars and total != 0) as progress:
            if self.ray is not None:
                totals, written = self._run_on_cluster(self.ray, producer, sources, format_, width, progress)
            elif not self.writes_to_stream and (width or self.is_divided or self.resume):
                totals, written = self._write_dataset(producer, sources, format_, width, progress)
            else:
                with console.output(self.output) as write, streaming(write, format_, width) as put:
                    totals = collect(producer.chunks(sources), put, progress, total)
                    if self.count:
                        write(b"%d\n" % totals.tokens)
        if written and written.was_up_to_date:
            if not self.quiet:
                console.say(f"{self.output} is up to date")
            return
        summary = EncodeSummary(self, format_, width, totals, written)
        summary.warn_of_conventions(producer.frame)
        if not self.quiet:
            summary.say()

    def _read_options(self, format_: str) -> ReadOptions:
        is_by_file = (self.count or format_ in FLAT_FORMATS) and not (self.has_pairs or self.is_chat)
        options = self.read_options("file" if is_by_file else "line")
        if self.pad and self.max_length:  # a block of blank lines must not pad to more ids than memory holds
            options = replace(options, block_size=max(min(_PADDED_IDS // self.max_length, options.block_size), 1))
        return replace(options, target_field=self.target_field, whole_records=self.is_chat)

    def _sources(self, options: ReadOptions) -> list[Source]:
        """With target files, those are the second half."""
        if not self.target:
            return [] if self.text else self.sources(options)
        from tokcli.corpus.pairs import check_sides, side_options

        source_options, target_options = side_options(options)
        sources, targets = self.sources(source_options), open_sources(self.target, self.glob, target_options)
        check_sides(sources, targets)
        return sources + targets

    def _checked(self, pipeline: Pipeline) -> Pipeline:
        if self.errors == "bytes" and not pipeline.carries_bytes:
            raise UsageError("--errors bytes needs a tokenizer with a token for every byte; use replace or skip")
        return pipeline.with_roles(self.roles)

    def _frame(self, pipeline: Pipeline) -> RowTemplate:
        return row_template(
            pipeline,
            add_special=not (self.no_add_special or self.is_chat),
            bos=self.bos,
            eos=self.eos,
            max_length=self.max_length,
            pad_id=pipeline.required_role("pad", "--pad") if self.pad else None,
        )

    def _producer(self, pipeline: Pipeline, options: ReadOptions, format_: str, width: int) -> Producer:
        shared = Producer.Shared(
            pipeline,
            self._frame(pipeline),
            NoWriter() if self.count else new_writer(format_, pipeline, width),
            dropout_for(pipeline, self.dropout, self.seed),
            options,
            [text.encode(errors="surrogateescape") for text in self.text],
            self.jobs,
        )
        if self.is_chat:
            return ChatProducer(shared, self.chat_template, self.tools, self.add_generation_prompt, format_)
        if not self.has_pairs:
            return TextProducer(shared, offsets=self.offsets, keeps_empty=format_ == "megatron")
        target = pipeline
        if self.target_tokenizer or self.target_lang or self.target_dictionary:
            name, lang = self.target_tokenizer or self.tokenizer_name, self.target_lang or self.lang
            dictionary = self.target_dictionary or (None if self.target_tokenizer else self.dictionary)
            target = self._checked(self.load_with(name, lang, dictionary, self.literal_special))
        return PairProducer(shared, target, self._frame(target), self.min_length or 0, has_two_files=bool(self.target))

    def _write_dataset(
        self, producer: Producer, sources: list[Source], format_: str, width: int, progress: Progress
    ) -> "tuple[Totals, Written]":
        from tokcli.dataset.writing.inputs import Inputs
        from tokcli.dataset.writing.writer import DatasetWriter
        from tokcli.formats.fingerprint import fingerprint

        totals = Totals()

        def produce(checksummed: Sequence[Source], router: "SplitRouter") -> None:
            totals.add(collect(producer.chunks(checksummed, router), router.put, progress, total_size(sources)))

        settings = producer.settings() | ({} if self.slice is None else {"slice": self.slice})
        writer = DatasetWriter(self._target(format_, width), Inputs(sources), fingerprint(producer.pipeline), settings)
        written = writer.write(produce, resume=self.resume)
        totals.tokens = written.manifest.tokens()
        return totals, written

    def _run_on_cluster(
        self, address: str, producer: Producer, sources: list[Source], format_: str, width: int, progress: Progress
    ) -> "tuple[Totals, Written | None]":
        from tokcli.jobs.encode.cluster import ClusterEncoding

        command = self.on_a_worker()
        new_producer = partial(command._producer, producer.pipeline, producer.options, format_, width)
        job = ClusterEncoding(address, producer, new_producer, sources, command.jobs or 1, progress)
        if not self.count:
            return job.write(command._target(format_, width), resume=self.resume)
        with console.output(self.output) as write:
            write(b"%d\n" % (totals := job.count()).tokens)
        return totals, None

    def _target(self, format_: str, width: int) -> Target:
        assert self.output
        if not self.is_divided:
            require_file_name(self.output)
        threads = thread_count(self.jobs, is_compiled=True)
        return Target(self.output, format_, width, self.shard_tokens, self.val_fraction or None, self.seed, threads)
