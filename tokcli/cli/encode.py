"""The encode command."""

import os
from typing import Any

from tokcli.cli import console
from tokcli.cli.command import Command, refuse_text_as_files
from tokcli.core.errors import byte_size, plural
from tokcli.corpus.sources import STDIN
from tokcli.jobs.encode.job import encode
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.encode.summary import EncodeSummary
from tokcli.storage.output import STDOUT

_WORTH_A_SUMMARY = 1 << 20  # bytes through a pipe


class Encode(Command[EncodeSettings]):
    """Turn text into token ids."""

    examples = (
        "tokcli encode corpus.jsonl -t openai-community/gpt2 -o train.bin",
        "tokcli encode chats.jsonl --chat -t Qwen/Qwen2.5-7B-Instruct -o sft.parquet",
        'echo "Hello world" | tokcli encode',
        "tokcli encode web/ --format npy --shard-tokens 100000000 -o shards/",
        "tokcli encode --config mix.toml --shuffle --max-tokens 10B -o s3://data/mix/",
        "tokcli encode web/ --format bin --ray auto --resume -o shards/",
        "tokcli encode docs/ --chunk 512 --overlap 64 -o chunks.parquet",
        "tokcli encode src/ --count --per-file --gitignore",
    )

    common = (
        *("--tokenizer", "--output", "--format", "--field", "--chat"),
        *("--pack", "--val-fraction", "--shard-tokens", "--count", "--text"),
    )
    kind = EncodeSettings

    def run(self) -> None:
        inputs, text, output = self.values.get("inputs", ()), self.values.get("text"), self.values.get("output", STDOUT)
        refuse_text_as_files("encode", inputs)
        if not (inputs or text or self.quiet) and os.isatty(0):
            console.say("Type text, and end with Ctrl-D. To encode something else, name a file or give --text.")
        settings = self.settings(inputs=inputs or [STDIN] * (not text), output=output)
        shows_ids = output == STDOUT and os.isatty(1) and not settings.count
        with console.progress_bars(wanted=not (self.quiet or shows_ids or text)) as progress:
            summary = encode(settings, progress)
        if self.quiet:
            return
        if summary.is_up_to_date:
            console.say(f"{output} is up to date")
        elif inputs or summary.files or (summary.bytes or 0) >= _WORTH_A_SUMMARY:
            console.say(_headline(settings, summary))
        console.say_all([*_shares(summary.sources), *summary.notes])


def _headline(settings: EncodeSettings, summary: EncodeSummary) -> str:
    noun = "conversation" if settings.is_chat else "pair" if settings.has_pairs else "document"
    size, files = summary.bytes if noun == "document" and not settings.changes_amounts else None, summary.files
    line = f"Encoded {plural(summary.documents, noun)} " + ("" if size is None else f"({byte_size(size)}) ")
    line += f"to {plural(summary.tokens, 'token')}"
    line += "" if summary.labelled_tokens is None else f" ({summary.labelled_tokens:,} with labels)"
    if settings.pack and summary.rows and not settings.pad:
        line += f" in {plural(summary.rows, 'row')}, {summary.tokens / summary.rows / settings.pack:.1%} full,"
    elif summary.rows != summary.documents:
        line += f" in {plural(summary.rows, 'chunk' if settings.chunk else 'row')},"
    elif summary.tokens and not (settings.max_length or settings.min_length) and size is not None:
        line += f", {size / summary.tokens:.2f} bytes per token,"
    line += f" in {console.seconds()}"
    if files:
        names = (
            " and ".join(files)
            if len(files) <= 2 or summary.shards == 1
            else f"{plural(summary.shards, 'shard')}, from {files[0]} on"
        )
        line += f"; wrote {names}" + (f" ({summary.dtype})" if summary.dtype else "")
    return line


def _shares(sources: list[dict[str, Any]]) -> list[str]:
    """Return a line for each source of a mixture, unless there is only one and it is taken once."""
    if not any("share" in source for source in sources) or (len(sources) == 1 and sources[0]["epochs"] in (1, None)):
        return []
    rows = [("source", "documents", "tokens", "share", "epochs")] + [
        (one["name"], f"{one['documents']:,}", f"{one['tokens']:,}", f"{one['share']:.1%}", f"{one['epochs'] or 0:.2f}")
        for one in sources
    ]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join((name.ljust(first), *map(str.rjust, figures, widths))) for name, *figures in rows]
