"""The decode command."""

import os

from tokcli.cli import console
from tokcli.cli.command import Command, refuse_text_as_files
from tokcli.core.errors import byte_size, plural
from tokcli.corpus.sources import STDIN
from tokcli.jobs.decode import DecodeSettings, decode
from tokcli.storage.output import STDOUT


class Decode(Command[DecodeSettings]):
    """Turn token ids back into text."""

    examples = (
        'echo "Hello world" | tokcli encode | tokcli decode',
        "tokcli decode train.bin -t openai-community/gpt2 -o train.txt",
        "tokcli decode sft.parquet --field labels",
        "tokcli decode shards/ --tokens 4800000:4804096 --origin",
        'tokcli decode --text "[15496, 995]" -t openai-community/gpt2',
    )

    common = ("--tokenizer", "--output", "--text", "--skip-special")
    kind = DecodeSettings

    def run(self) -> None:
        inputs, text, output = self.values.get("inputs", ()), self.values.get("text"), self.values.get("output", STDOUT)
        refuse_text_as_files("decode", inputs)
        if not (inputs or text or self.quiet) and os.isatty(0):
            console.say("Type ids, and end with Ctrl-D. To decode something else, name a file or give --text.")
        shows_bars = not self.quiet and (output != STDOUT or not os.isatty(1)) and bool(inputs)
        with console.progress_bars(wanted=shows_bars) as progress:
            summary = decode(self.settings(inputs=inputs or [STDIN] * (not text), output=output), progress)
        if summary.files and not self.quiet:
            done = f"Decoded {plural(summary.tokens, 'token')} to {byte_size(summary.bytes)}"
            console.say(f"{done} in {console.seconds()}; wrote {output}")
        console.say_all(() if self.quiet else summary.notes)
