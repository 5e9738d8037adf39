"""tokcli encode"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tokcli.cli import console
from tokcli.cli.options import option
from tokcli.cli.shared_options import ReadsText, SetsRoles, UsesTokenizer
from tokcli.corpus.batch import Task
from tokcli.corpus.reader import read, read_texts
from tokcli.corpus.sources import total_size
from tokcli.engine.encode import EncodeJob, Totals, collect, make_frame, required_role
from tokcli.errors import UsageError, plural, warn
from tokcli.idfiles.formats import FORMATS, WIDTHS, format_for, width_for
from tokcli.idfiles.writers import NoWriter, new_writer
from tokcli.kernels.encoder import dropout_for
from tokcli.kernels.rows import Frame
from tokcli.pipeline.pipeline import Pipeline

_OUTPUT, _SPECIAL, _LENGTH = "Output", "Special tokens", "Length and dropout"
_PADDED_IDS = 1 << 24
_WORTH_A_SUMMARY = 1 << 20  # bytes through a pipe


@dataclass(kw_only=True, eq=False, repr=False)
class Encode(SetsRoles, UsesTokenizer, ReadsText):
    """Turn text into token ids."""

    examples = (
        'echo "Hello world" | tokcli encode',
        "tokcli encode corpus.jsonl -t openai-community/gpt2 --eos -o train.bin",
        "tokcli encode book.txt --count",
    )

    text: Sequence[str] = option(
        "--text", repeatable=True, metavar="STR", group="Input", help="Encode this, not files."
    )
    output: str | None = option("-o", "--output", metavar="FILE", group=_OUTPUT, help="Default: stdout.")
    format: str | None = option("--format", choices=FORMATS, group=_OUTPUT, help="Default: by suffix, else ids.")
    dtype: str | None = option(
        "--dtype", choices=tuple(WIDTHS), group=_OUTPUT, help="For bin. Default: uint16 if every id fits."
    )
    count: bool = option("--count", kind=bool, group=_OUTPUT, help="Print only the number of tokens.")
    offsets: bool = option("--offsets", kind=bool, group=_OUTPUT, help="Write jsonl with tokens and offsets.")
    bos: bool = option("--bos", kind=bool, group=_SPECIAL, help="Start each document with one BOS.")
    eos: bool = option("--eos", kind=bool, group=_SPECIAL, help="End each document with one EOS.")
    no_add_special: bool = option(
        "--no-add-special", kind=bool, group=_SPECIAL, help="Leave out the tokenizer's own template."
    )
    literal_special: bool = option(
        "--literal-special", kind=bool, group=_SPECIAL, help="Treat special tokens in the text as plain text."
    )
    max_length: int | None = option(
        "--max-length", kind=int, metavar="N", group=_LENGTH, help="Cut each document to N tokens."
    )
    pad: bool = option("--pad", kind=bool, group=_LENGTH, help="Pad each document to --max-length.")
    dropout: float | None = option(
        "--dropout", kind=float, metavar="P", group=_LENGTH, help="Skip each BPE merge with probability P."
    )
    seed: int = option("--seed", kind=int, default=0, metavar="N", group=_LENGTH, help="The seed for --dropout.")

    def run(self) -> None:
        format_ = self._checked_format()
        options = self.read_options("file" if self.count or format_ == "bin" else "line")
        if self.pad and self.max_length:  # a block of blank lines must not pad to more ids than memory holds
            options = replace(options, block_size=max(min(_PADDED_IDS // self.max_length, options.block_size), 1))
        sources = [] if self.text else self.sources(options)
        console.refuse_to_overwrite(self.output, sources, self.tokenizer_files)
        pipeline = self.with_roles(self.load(literal_special=self.literal_special))
        if self.errors == "bytes" and not pipeline.carries_bytes:
            raise UsageError("--errors bytes needs a tokenizer with a token for every byte; use replace or skip")
        frame, dropout = self._frame(pipeline), dropout_for(pipeline, self.dropout, self.seed)
        width = width_for(self.dtype, pipeline.id_limit) if format_ == "bin" or self.dtype else 0
        if self.seed and not dropout and self.dropout is None:
            raise UsageError("--seed is for --dropout; give both")
        if self.dtype and format_ != "bin":
            raise UsageError("--dtype is for binary output; add --format bin, or write to a .bin file")

        total = total_size(sources)
        shows_bars = not self.quiet and not (console.is_stdout(self.output) and os.isatty(1) and not self.count)
        with (
            console.output(self.output) as write,
            console.progress_bars(wanted=shows_bars and total != 0) as progress,
        ):
            if self.offsets:
                from tokcli.engine.offsets import records

                tasks = self._texts() if self.text else read(sources, options)
                totals = collect(records(pipeline, tasks, frame, dropout), write, progress, total)
            else:
                job = EncodeJob(
                    pipeline,
                    frame,
                    NoWriter() if self.count else new_writer(format_, pipeline, width),
                    dropout,
                )
                tasks = self._texts() if self.text else job.read(sources, options)
                has_parts = options.reads_whole_files
                totals = job.run(tasks, write, jobs=self.jobs, has_parts=has_parts, progress=progress, total=total)
            if self.count:
                write(b"%d\n" % totals.tokens)
        if format_ == "bin" and totals.documents > 1 and not (frame.head or frame.tail or self.pad):
            warn(f"{totals.documents:,} documents are joined with nothing between them; --eos separates them")
        if not self.quiet:
            self._summarize(totals, width)

    def _checked_format(self) -> str:
        format_ = format_for(self.output, self.format or ("jsonl" if self.offsets and not self.output else None))
        conflicts = [
            (self.text and self.inputs, "give --text or files, not both"),
            (
                self.text and (self.field or self.input_format or self.encoding or self.separator or self.glob),
                "--text is taken as it is; leave out the options for reading files",
            ),
            (
                self.count and (self.format or self.offsets or format_ != "ids"),
                "--count writes no ids; leave out --format and --offsets",
            ),
            (self.offsets and format_ != "jsonl", "--offsets needs jsonl; add --format jsonl"),
            (self.offsets and self.errors == "bytes", "JSON cannot hold raw bytes; use --errors replace"),
            (self.pad and self.max_length is None, "--pad needs a length; add --max-length N"),
            (
                format_ == "bin" and console.is_stdout(self.output) and os.isatty(1),
                "binary ids would garble the terminal; add -o FILE or a pipe",
            ),
        ]
        for is_present, message in conflicts:
            if is_present:
                raise UsageError(message)
        return format_

    def _frame(self, pipeline: Pipeline) -> Frame:
        return make_frame(
            pipeline,
            add_special=not self.no_add_special,
            bos=self.bos,
            eos=self.eos,
            max_length=self.max_length,
            pad_id=required_role(pipeline, "pad", "--pad") if self.pad else None,
        )

    def _texts(self) -> Iterator[Task]:
        return read_texts((text.encode(errors="surrogateescape") for text in self.text), "--text", self.errors)

    def _summarize(self, totals: Totals, width: int) -> None:
        if self.inputs or not console.is_stdout(self.output) or totals.bytes_read >= _WORTH_A_SUMMARY:
            line = f"Encoded {plural(totals.documents, 'document')} ({console.size(totals.text_bytes)}) "
            line += f"to {plural(totals.tokens, 'token')}"
            if totals.tokens and self.max_length is None:
                line += f", {totals.text_bytes / totals.tokens:.2f} bytes per token,"
            line += f" in {console.seconds()}"
            if not console.is_stdout(self.output):
                line += f"; wrote {self.output}" + (f" (uint{8 * width})" if width else "")
            console.say(line)
        if totals.cut_off:
            console.say(f"--max-length cut off {plural(totals.cut_off, 'token')}")
        if totals.special_tokens and not self.text:
            count = plural(totals.special_tokens, "special token")
            console.say(f"The text spells out {count}; --literal-special would keep them as plain text")
