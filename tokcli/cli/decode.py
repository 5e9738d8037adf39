"""tokcli decode"""

import os
from collections.abc import Sequence

from tokcli.cli import console
from tokcli.cli.options import option
from tokcli.cli.shared_options import UsesTokenizer
from tokcli.corpus.sources import Source
from tokcli.dataset.formats import BINARY_FORMATS, FORMATS, WIDTHS
from tokcli.dataset.reading.files import IdFile, open_id_files
from tokcli.dataset.target import index_name
from tokcli.errors import UsageError, plural
from tokcli.jobs.decode import DecodeJob, DecodeOptions


class Decode(UsesTokenizer):
    """Turn token ids back into text."""

    examples = (
        'echo "Hello world" | tokcli encode | tokcli decode',
        "tokcli decode train.bin -t openai-community/gpt2 -o train.txt",
        'tokcli decode --text "[15496, 995]" -t openai-community/gpt2',
    )

    inputs: Sequence[str] = option(
        repeatable=True, metavar="FILE", help="Files of ids, or a manifest; - or none for stdin."
    )
    text: Sequence[str] = option(
        "--text", repeatable=True, metavar="IDS", group="Input", help="Decode this, not files."
    )
    format: str | None = option(
        "--format",
        "--input-format",
        choices=FORMATS,
        group="Input",
        help="Default: by manifest, header or suffix, else ids.",
    )
    dtype: str | None = option(
        "--dtype",
        choices=tuple(WIDTHS),
        group="Input",
        help="For bin. Default: the manifest's, else uint16 if it fits.",
    )
    output: str | None = option("-o", "--output", metavar="FILE", group="Output", help="Default: stdout.")
    unit: str = option(
        "--unit",
        choices=("line", "file"),
        default="line",
        group="Output",
        help="line ends each document with LF; file does not.",
    )
    skip_special: bool = option("--skip-special", kind=bool, group="Output", help="Leave out special tokens.")
    cleanup: bool = option("--cleanup", kind=bool, group="Output", help="Close gaps before punctuation and clitics.")

    def run(self) -> None:
        if self.text and self.inputs:
            raise UsageError("give --text or files, not both")
        files = [IdFile(_argument(text), self.format or "ids") for text in self.text]
        files = files or open_id_files(self.inputs, self.format)
        indexes = [index_name(file.source.name) for file in files if file.format == "megatron"]
        others = [*self.tokenizer_files, *self.inputs, *indexes]
        console.refuse_to_overwrite(self.output, [file.source for file in files], others)
        if self.dtype and all(file.format not in BINARY_FORMATS for file in files):
            raise UsageError("--dtype is for binary input; add --format bin")
        width = WIDTHS[self.dtype] if self.dtype else None
        job = DecodeJob(self.load(), DecodeOptions(width, self.unit == "line", self.skip_special, cleanup=self.cleanup))
        to_file = not console.is_stdout(self.output)
        shows_bars = not self.quiet and (to_file or not os.isatty(1)) and bool(self.inputs)
        with console.output(self.output) as write, console.progress_bars(wanted=shows_bars) as progress:
            totals = job.run(files, write, jobs=self.jobs, progress=progress)
        if to_file and not self.quiet:
            done = f"Decoded {plural(totals.tokens, 'token')} to {console.size(totals.text_bytes)}"
            console.say(f"{done} in {console.seconds()}; wrote {self.output}")


def _argument(text: str) -> Source:
    return Source("--text", lambda size: iter([text.encode(errors="surrogateescape") + b"\n"]))
