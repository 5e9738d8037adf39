"""The convert command."""

from collections.abc import Sequence
from typing import Any

from tokcli.cli import console
from tokcli.cli.options import option
from tokcli.cli.shared_options import ChoosesDocuments, ReadsBareFiles, SetsRoles
from tokcli.errors import UsageError, plural
from tokcli.formats.targets import FORMATS
from tokcli.jobs.convert.job import ConvertSettings, convert

_EDITS = "Edits, which move no id"


class Convert(SetsRoles, ReadsBareFiles, ChoosesDocuments):
    """Write a tokenizer in another format, if the result proves to give the same ids; or join a dataset."""

    examples = (
        "tokcli convert tokenizer.model mistral/ --bos",
        "tokcli convert cl100k_base.tiktoken tokenizer.json --verify corpus.txt",
        "tokcli convert my-model/ my-model.gguf",
        "tokcli convert base/ chat/ --special '<|user|>' --pad-to-multiple-of 64",
        "tokcli convert slices/ train.bin",
    )

    common = ("--to", "--verify", "--allow-lossy")
    settings_kinds = (ConvertSettings,)

    paths: Sequence[str] = option(
        repeatable=True, metavar="SOURCE DEST", help="Anything that -t takes, or a folder of slices; and a path."
    )
    to: str | None = option(
        "--to", metavar="FORMAT", choices=tuple(FORMATS), help="Default: by DEST's name, suffix or final /."
    )
    verify: Sequence[str] = option("--verify", repeatable=True, metavar="CORPUS", help="Compare on this text too.")
    add_token: Sequence[str] = option(
        "--add-token", repeatable=True, metavar="TOKEN", group=_EDITS, help="One more ordinary token."
    )
    special: Sequence[str] = option(
        "--special", repeatable=True, metavar="TOKEN", group=_EDITS, help="One more special token."
    )
    claim: Sequence[str] = option(
        "--claim", repeatable=True, metavar="TOKEN", group=_EDITS, help="Give the first free placeholder this name."
    )
    chat_template: str | None = option("--chat-template", metavar="FILE", group=_EDITS, help="A Jinja template.")
    bos: bool = option("--bos", kind=bool, group=_EDITS, help="Have the tokenizer start each text with BOS.")
    eos: bool = option("--eos", kind=bool, group=_EDITS, help="Have the tokenizer end each text with EOS.")
    pad_to_multiple_of: int | None = option(
        "--pad-to-multiple-of", kind=int, metavar="N", group=_EDITS, help="Fill the vocabulary with unused tokens."
    )

    def from_config(self, values: dict[str, Any]) -> dict[str, Any]:
        """One path on the command line is the DEST for the file's source."""
        source, dest = ([values.pop(key)] if key in values else [] for key in ("source", "dest"))
        return values | {"inputs": [*source, *(self.paths or dest)] if len(self.paths) < 2 else self.paths}

    def run(self) -> None:
        if len(self.paths) != 2 or self.paths[1] in ("", "-"):
            raise UsageError("convert takes a SOURCE and a DEST, such as: tokcli convert tokenizer.model mistral/")
        with console.progress_bars(wanted=not self.quiet) as progress:
            summary = convert(self.settings(ConvertSettings, source=self.paths[0], dest=self.paths[1]), progress)
        if summary.documents is not None and summary.tokens is not None:
            done = f"Joined {plural(summary.documents, 'document')} with {plural(summary.tokens, 'token')}"
        else:
            proof = f"with the same ids on {plural(summary.same_texts, 'text')}" if summary.is_exact else "with losses"
            proof += f" and others on {summary.excused_texts:,}, as noted below" * bool(summary.excused_texts)
            done = f"Converted {plural(summary.vocab_size, 'token')} {proof}"
        if not self.quiet:
            console.say(f"{done}, in {console.seconds()}; wrote {', '.join(summary.files)}")
            console.say_all(summary.notes)
