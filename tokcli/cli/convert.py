"""tokcli convert"""

import os
from collections.abc import Sequence

from tokcli.cli import console
from tokcli.cli.options import option
from tokcli.cli.shared_options import ChoosesDocuments, ReadsBareFiles, SetsRoles, tokenizer_files
from tokcli.corpus.reader import open_sources, read
from tokcli.corpus.sources import total_size
from tokcli.errors import TokenizerError, UsageError, plural, warn
from tokcli.formats.hf.config import CONFIG_FILES, read_chat_template
from tokcli.formats.targets import FORMATS, Destination
from tokcli.training.adapt.edits import Edits

_EDITS = "Edits, which move no id"


class Convert(SetsRoles, ReadsBareFiles, ChoosesDocuments):
    """Write a tokenizer in another format, if the result proves to give the same ids."""

    examples = (
        "tokcli convert tokenizer.model mistral/ --bos",
        "tokcli convert cl100k_base.tiktoken tokenizer.json --verify corpus.txt",
        "tokcli convert my-model/ my-model.gguf",
        "tokcli convert base/ chat/ --special '<|user|>' --pad-to-multiple-of 64",
    )

    paths: Sequence[str] = option(repeatable=True, metavar="SOURCE DEST", help="Anything that -t takes, and a path.")
    to: str | None = option(
        "--to", metavar="FORMAT", choices=tuple(FORMATS), help="Default: by DEST's name, suffix or final /."
    )
    verify: Sequence[str] = option("--verify", repeatable=True, metavar="CORPUS", help="Compare on this text too.")
    allow_lossy: bool = option("--allow-lossy", kind=bool, help="Write it even if ids change.")
    add_token: Sequence[str] = option(
        "--add-token", repeatable=True, metavar="TOKEN", group=_EDITS, help="One more ordinary token."
    )
    special_tokens: Sequence[str] = option(
        "--special", repeatable=True, metavar="TOKEN", group=_EDITS, help="One more special token."
    )
    chat_template: str | None = option("--chat-template", metavar="FILE", group=_EDITS, help="A Jinja template.")
    bos: bool = option("--bos", kind=bool, group=_EDITS, help="Have the tokenizer start each text with BOS.")
    eos: bool = option("--eos", kind=bool, group=_EDITS, help="Have the tokenizer end each text with EOS.")
    pad_to_multiple_of: int | None = option(
        "--pad-to-multiple-of", kind=int, metavar="N", group=_EDITS, help="Fill the vocabulary with unused tokens."
    )

    def run(self) -> None:
        from tokcli.jobs.convert import try_conversion

        if len(self.paths) != 2 or self.paths[1] in ("", "-"):
            raise UsageError("convert takes a SOURCE and a DEST, such as: tokcli convert tokenizer.model mistral/")
        name, destination = self.paths[0], Destination.of(self.paths[1], self.to)
        if not self.verify:
            self.refuse_input_flags("--verify")
        options = self.read_options("line")
        sources = open_sources(self.verify, self.glob, options) if self.verify else []
        source = self._edits(destination).apply(self.load_bare(name))
        with console.progress_bars(wanted=not self.quiet) as progress:
            conversion = try_conversion(source, destination, read(sources, options), progress, total_size(sources))
        inputs = [*_source_files(name), *filter(None, (self.vocab, self.chat_template))]
        for path in conversion.paths:
            console.refuse_to_overwrite(path, sources, inputs)
        if conversion.problems and not self.allow_lossy:
            problems = "; ".join(conversion.problems)
            raise TokenizerError(f"nothing written, since {problems}. Choose another format, or add --allow-lossy")
        for problem in conversion.problems:
            warn(problem)
        conversion.write()
        if not self.quiet:
            proof = "with losses" if conversion.problems else f"with the same ids on {plural(conversion.texts, 'text')}"
            proof += f" and others on {conversion.excused:,}, as warned" * bool(conversion.excused)
            done = f"Converted {plural(source.vocab_size, 'token')} {proof}, in {console.seconds()}"
            console.say(f"{done}; wrote {', '.join(conversion.paths)}")

    def _edits(self, destination: Destination) -> Edits:
        template = None
        if self.chat_template is not None:
            from tokcli.chat.template import compile_template

            if not (FORMATS[destination.format].holds_settings or self.allow_lossy):
                raise TokenizerError(f"{destination.name} has no place for a chat template; write a directory, DEST/")
            compile_template(template := read_chat_template(self.chat_template))
        return Edits(
            self.add_token, self.special_tokens, self.roles, template, self.pad_to_multiple_of, self.bos, self.eos
        )


def _source_files(name: str) -> list[str]:
    """A config beside the source holds what a conversion would not put back, such as the model's class."""
    if os.path.isdir(name) or os.path.basename(name) in ("vocab.json", "merges.txt"):
        return tokenizer_files(name)
    return [name, *(os.path.join(os.path.dirname(name), file) for file in CONFIG_FILES if os.path.exists(name))]
