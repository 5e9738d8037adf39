"""The decode command."""

import os
from collections.abc import Sequence

from tokcli.cli import console
from tokcli.cli.hints import refuse_text_as_files
from tokcli.cli.options import option
from tokcli.cli.shared_options import SyncsOutput, UsesTokenizer
from tokcli.corpus.sources import STDIN
from tokcli.dataset.formats import FORMATS, WIDTHS
from tokcli.errors import byte_size, plural
from tokcli.jobs.decode import DecodeSettings, decode
from tokcli.storage.output import STDOUT


class Decode(SyncsOutput, UsesTokenizer):
    """Turn token ids back into text."""

    examples = (
        'echo "Hello world" | tokcli encode | tokcli decode',
        "tokcli decode train.bin -t openai-community/gpt2 -o train.txt",
        'tokcli decode --text "[15496, 995]" -t openai-community/gpt2',
    )

    common = ("--tokenizer", "--output", "--text", "--skip-special")
    settings_kinds = (DecodeSettings,)

    inputs: Sequence[str] = option(
        repeatable=True, metavar="FILE", help="Files of ids, a manifest or a folder; - or none for stdin."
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
        refuse_text_as_files("decode", self.inputs)
        if not (self.inputs or self.text or self.quiet) and os.isatty(0):
            console.say("Type ids, and end with Ctrl-D. To decode something else, name a file or give --text.")
        inputs, output = self.inputs or [STDIN] * (not self.text), STDOUT if self.output is None else self.output
        shows_bars = not self.quiet and (output != STDOUT or not os.isatty(1)) and bool(self.inputs)
        with console.progress_bars(wanted=shows_bars) as progress:
            summary = decode(self.settings(DecodeSettings, inputs=inputs, output=output), progress)
        if summary.files and not self.quiet:
            done = f"Decoded {plural(summary.tokens, 'token')} to {byte_size(summary.bytes)}"
            console.say(f"{done} in {console.seconds()}; wrote {output}")
        console.say_all(() if self.quiet else summary.notes)
