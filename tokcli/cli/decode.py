"""tokcli decode"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from tokcli.cli import console
from tokcli.cli.options import option
from tokcli.cli.shared_options import UsesTokenizer
from tokcli.corpus.sources import Source, open_paths
from tokcli.engine.decode import DecodeJob, DecodeOptions
from tokcli.errors import UsageError, plural
from tokcli.idfiles.formats import FORMATS, WIDTHS, format_for, width_for


@dataclass(kw_only=True, eq=False, repr=False)
class Decode(UsesTokenizer):
    """Turn token ids back into text."""

    examples = (
        'echo "Hello world" | tokcli encode | tokcli decode',
        "tokcli decode train.bin -t openai-community/gpt2 -o train.txt",
        'tokcli decode --text "[15496, 995]" -t openai-community/gpt2',
    )

    inputs: Sequence[str] = option(repeatable=True, metavar="FILE", help="Files of ids; - or none for stdin.")
    text: Sequence[str] = option(
        "--text", repeatable=True, metavar="IDS", group="Input", help="Decode this, not files."
    )
    format: str | None = option(
        "--format", "--input-format", choices=FORMATS, group="Input", help="Default: by suffix, else ids."
    )
    dtype: str | None = option(
        "--dtype", choices=tuple(WIDTHS), group="Input", help="For bin. Default: uint16 if every id fits."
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

    def run(self) -> None:
        if self.text and self.inputs:
            raise UsageError("give --text or files, not both")
        sources = [_argument(text) for text in self.text] or open_paths(self.inputs, takes_binary=True)
        console.refuse_to_overwrite(self.output, sources, self.tokenizer_files)
        if self.dtype and all(format_for(source.inner_name, self.format) != "bin" for source in sources):
            raise UsageError("--dtype is for binary input; add --format bin")
        pipeline = self.load()
        width = WIDTHS[self.dtype] if self.dtype else width_for(None, pipeline.id_limit)
        job = DecodeJob(pipeline, DecodeOptions(self.format, width, self.unit == "line", self.skip_special))
        to_file = not console.is_stdout(self.output)
        shows_bars = not self.quiet and (to_file or not os.isatty(1)) and bool(self.inputs)
        with console.output(self.output) as write, console.progress_bars(wanted=shows_bars) as progress:
            totals = job.run(sources, write, jobs=self.jobs, progress=progress)
        if to_file and not self.quiet:
            done = f"Decoded {plural(totals.tokens, 'token')} to {console.size(totals.text_bytes)}"
            console.say(f"{done} in {console.seconds()}; wrote {self.output}")


def _argument(text: str) -> Source:
    return Source("--text", lambda size: iter([text.encode(errors="surrogateescape") + b"\n"]))
