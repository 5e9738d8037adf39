"""The convert command."""

from tokcli.cli import console
from tokcli.cli.command import Command
from tokcli.core.errors import UsageError, plural
from tokcli.core.options import Option
from tokcli.jobs.convert import ConvertSettings, convert


class Convert(Command[ConvertSettings]):
    """Write a tokenizer in another format, if the result proves to give the same ids; or a dataset."""

    examples = (
        "tokcli convert tokenizer.model mistral/ --bos",
        "tokcli convert cl100k_base.tiktoken tokenizer.json --verify corpus.txt",
        "tokcli convert my-model/ my-model.gguf",
        "tokcli convert base/ chat/ --special '<|user|>' --pad-to-multiple-of 64",
        "tokcli convert base/ tools/ --claim '<|tool|>' --with-weights",
        "tokcli convert slices/ train.bin",
        "tokcli convert web.idx shards/ --to llmc",
    )

    common = ("--to", "--verify", "--allow-lossy")
    kind = ConvertSettings
    arguments = Option("Anything that -t takes, or a dataset; and a path.", metavar="SOURCE DEST", is_repeatable=True)

    def run(self) -> None:
        paths = self.values.get("arguments", ())
        # One path on the command line is the DEST for a config file's source.
        paths = (*(self.values.get(name) for name in ("source", "dest")[: max(2 - len(paths), 0)]), *paths)
        if len(paths) != 2 or None in paths or paths[1] in ("", "-"):
            raise UsageError("convert takes a SOURCE and a DEST, such as: tokcli convert tokenizer.model mistral/")
        with console.progress_bars(wanted=not self.quiet) as progress:
            summary = convert(self.settings(source=paths[0], dest=paths[1]), progress)
        if summary.documents is not None and summary.tokens is not None:
            verb = "Converted" if self.values.get("to") else "Joined"
            done = f"{verb} {plural(summary.documents, 'document')} with {plural(summary.tokens, 'token')}"
        else:
            proof = f"with the same ids on {plural(summary.same_texts, 'text')}" if summary.is_exact else "with losses"
            proof += f" and others on {summary.excused_texts:,}, as noted below" * bool(summary.excused_texts)
            done = f"Converted {plural(summary.vocab_size, 'token')} {proof}"
        if not self.quiet:
            console.say(f"{done}, in {console.seconds()}; wrote {', '.join(summary.files)}")
            console.say_all(summary.notes)
