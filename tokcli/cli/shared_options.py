"""The options that several commands have."""

from collections.abc import Sequence

from tokcli.cli.options import MACHINES, Command, option
from tokcli.corpus.options import ERROR_POLICIES, INPUT_FORMATS, UNITS
from tokcli.pipeline.presets import READABLE


class ChoosesDocuments(Command):
    """The flags that say which files are read, and what a document in them is."""

    glob: Sequence[str] = option(
        "--glob",
        repeatable=True,
        metavar="PATTERN",
        group="Input",
        help="Read only these files of a directory or archive.",
    )
    gitignore: bool = option("--gitignore", kind=bool, group="Input", help="Leave out the files that Git ignores.")
    input_format: str | None = option(
        "--input-format",
        choices=INPUT_FORMATS,
        group="Input",
        help="Default: by suffix. raw detects nothing.",
    )
    unit: str | None = option("--unit", choices=UNITS, group="Input", help="What a document is, in plain text.")
    separator: str | None = option(
        "--separator", metavar="STR", group="Input", help=r"What stands between documents; \n is a line end."
    )
    field: str | None = option(
        "--field",
        metavar="NAME",
        group="Input",
        help="A name, a dotted path or a column number. Default: text.",
    )
    template: str | None = option(
        "--template", metavar="STR", group="Input", help=r"A document of several fields: '{question}\n{answer}'."
    )
    header: str | None = option(
        "--header",
        choices=("yes", "no"),
        metavar="ANSWER",
        group="Input",
        help="Whether a table has one, with a column number.",
    )
    delimiter: str | None = option(
        "--delimiter", metavar="CHAR", group="Input", help="Between a table's columns. Default: by content."
    )
    encoding: str | None = option(
        "--encoding", metavar="CHARSET", group="Input", help="Default: UTF-8, or what a BOM says."
    )
    errors: str = option(
        "--errors",
        choices=ERROR_POLICIES,
        default="strict",
        metavar="POLICY",
        group="Input",
        help="For bad bytes and bad records.",
    )


class ReadsText(ChoosesDocuments):
    """The arguments of a command whose inputs are a corpus."""

    inputs: Sequence[str] = option(
        repeatable=True, metavar="FILE", help="Files, directories or URLs; - or none for stdin."
    )


class Distributes(Command):
    """The flags that divide a job among machines."""

    slice: str | None = option(
        "--slice", metavar="I/N", group=MACHINES, help="Take only slice I of N of the input; I is from 0."
    )
    ray: str | None = option(
        "--ray",
        metavar="ADDRESS",
        group=MACHINES,
        help="Run on this Ray cluster: HOST:PORT, or auto. -j is then a task's CPUs.",
    )


class ReadsBareFiles(Command):
    """The flags that supply what a bare vocabulary file does not say."""

    preset: str | None = option(
        "--preset", choices=READABLE, group="Tokenizer", help="The split rule for bare merges, ranks or vocab.txt."
    )
    pattern: str | None = option("--pattern", metavar="REGEX", group="Tokenizer", help="The same, as a pattern.")
    vocab: str | None = option("--vocab", metavar="FILE", group="Tokenizer", help="The vocabulary for bare merges.")
    lang: str | None = option(
        "--lang", metavar="CODE", group="Tokenizer", help="The language, for XLM, NLLB, mBART and Whisper."
    )


class UsesTokenizer(ReadsBareFiles):
    """The flags that name the tokenizer of a command."""

    tokenizer: str | None = option(
        "-t",
        "--tokenizer",
        metavar="NAME",
        group="Tokenizer",
        help="A file, a model directory, a Hub name or a URL. Default: $TOKCLI_TOKENIZER, else ./tokenizer.json.",
    )
    dictionary: str | None = option(
        "--dictionary", metavar="FILE", group="Tokenizer", help="Use this dictionary's ids for the tokens."
    )


class SyncsOutput(Command):
    """The flag of a command that syncs its output to the disk."""

    no_sync: bool = option("--no-sync", kind=bool, group="Output", help="Do not wait for the disk to have the output.")


class SetsRoles(Command):
    """The flags that say which tokens are BOS, EOS and padding."""

    bos_token: str | None = option("--bos-token", metavar="TOKEN", group="Special tokens", help="The BOS token.")
    eos_token: str | None = option("--eos-token", metavar="TOKEN", group="Special tokens", help="The EOS token.")
    pad_token: str | None = option("--pad-token", metavar="TOKEN", group="Special tokens", help="The PAD token.")
