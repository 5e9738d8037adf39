"""The inspect command."""

from collections.abc import Sequence

from tokcli.cli import console
from tokcli.cli.options import option
from tokcli.cli.shared_options import ChoosesDocuments, ReadsBareFiles
from tokcli.errors import InputError, UsageError, plural
from tokcli.jobs.inspect.job import InspectSettings, InspectSummary, inspect
from tokcli.pipeline.spec import Json
from tokcli.storage.output import STDOUT, stream_output

_VOCABULARY, _TEXT, _CORPUS, _OUTPUT = "Vocabulary", "Text", "Corpus", "Output"
_FAILURES_SHOWN = 40


class Inspect(ReadsBareFiles, ChoosesDocuments):
    """Show a tokenizer, compare several, measure them on text, and check the figures."""

    examples = (
        "tokcli inspect openai-community/gpt2",
        'tokcli inspect mine.json other.json --text "Hello, 世界" --explain',
        "tokcli inspect --corpus en.txt --corpus fr.txt --sweep --html report.html",
        "tokcli inspect Qwen/Qwen2.5-7B-Instruct --corpus chats.jsonl --chat",
        "tokcli inspect --corpus held-out.txt --check 'bytes_per_token>=3.5'",
    )

    common = ("--text", "--corpus", "--check", "--json", "--html")
    settings_kinds = (InspectSettings,)

    names: Sequence[str] = option(
        repeatable=True, metavar="TOKENIZER", help="Default: $TOKCLI_TOKENIZER, else ./tokenizer.json."
    )
    more_names: Sequence[str] = option(
        "-t", "--tokenizer", repeatable=True, metavar="NAME", group="Tokenizer", help="One more to look at."
    )
    listed: str | None = option("--list", choices=("vocab", "merges"), group=_VOCABULARY, help="One on each line.")
    find: Sequence[str] = option(
        "--find", repeatable=True, metavar="TEXT", group=_VOCABULARY, help="The tokens that hold this."
    )
    ids: Sequence[int] = option(
        "--id", kind=int, repeatable=True, metavar="N", group=_VOCABULARY, help="This id's token."
    )
    waste: bool = option(
        "--waste", kind=bool, group=_VOCABULARY, help="Tokens that are unused, rare or parts of characters."
    )
    formats: bool = option("--formats", kind=bool, group=_VOCABULARY, help="The formats that hold it without loss.")
    text: Sequence[str] = option(
        "--text", repeatable=True, metavar="STR", group=_TEXT, help="Show its tokens; for a chat record, the loss mask."
    )
    explain: bool = option("--explain", kind=bool, group=_TEXT, help="Show each stage, and each merge.")
    chat: bool = option(
        "--chat", kind=bool, group=_TEXT, help="The corpus is conversations, or the text is a user's message."
    )
    chat_template: str | None = option(
        "--chat-template", metavar="FILE", group=_TEXT, help="In place of the model's own."
    )
    no_add_special: bool = option(
        "--no-add-special", kind=bool, group=_TEXT, help="Leave out the tokenizer's template."
    )
    literal_special: bool = option(
        "--literal-special", kind=bool, group=_TEXT, help="Treat special tokens as plain text."
    )
    corpus: Sequence[str] = option(
        "--corpus", repeatable=True, metavar="PATH", group=_CORPUS, help="A file, a directory or - to measure on."
    )
    per_file: bool = option("--per-file", kind=bool, group=_CORPUS, help="Each file of a directory is a corpus.")
    parallel: bool = option(
        "--parallel", kind=bool, group=_CORPUS, help="They are translations; show how fairly each is treated."
    )
    bigram: bool = option("--bigram", kind=bool, group=_CORPUS, help="Bits per byte of a bigram model.")
    sweep: bool = option("--sweep", kind=bool, group=_CORPUS, help="Compression if BPE had stopped sooner.")
    sizes: str | None = option("--sizes", metavar="N,N", group=_CORPUS, help="The vocabulary sizes to sweep.")
    json: bool = option("--json", kind=bool, group=_OUTPUT, help="Print every figure as JSON.")
    html: str | None = option("--html", metavar="FILE", group=_OUTPUT, help="Also write a page with charts.")
    check: Sequence[str] = option(
        "--check", repeatable=True, metavar="EXPR", group=_OUTPUT, help="Exit 1 unless it holds, as 'unk_rate<=0'."
    )

    def overruled(self, given: set[str]) -> set[str]:
        return given | {"tokenizer"} if self.names else given

    def run(self) -> None:
        names = [*self.names, *self.more_names]
        if self.listed and len(names) > 1 and not self.json:
            raise UsageError("--list takes one tokenizer; add --json")
        if self.html == STDOUT and self.json:
            raise UsageError("--json and --html - would both go to stdout; give --html a file")
        settings = self.settings(InspectSettings, tokenizer=names, list=self.listed, id=self.ids)
        with console.progress_bars(wanted=not self.quiet) as progress:
            summary = inspect(settings, progress, is_whole=self.json)
        report = summary.report
        try:
            if self.json:
                with stream_output(STDOUT) as write:
                    write(_json(report))
            elif self.html != STDOUT and not (self.quiet and (self.check or self.html)):
                _print(report, with_profiles=settings.is_overview)
                for note in () if self.quiet else summary.notes:
                    console.say(note)
        finally:  # a reader that has left must not turn a failed check into success
            _require_passed(summary)


def _print(report: Json, *, with_profiles: bool) -> None:
    from tokcli.analysis.report import layout
    from tokcli.cli import terminal

    with stream_output(STDOUT, escapes=False) as write:  # it has colours
        for table in filter(None, map(layout.listing, report["tokenizers"])):
            write("".join("\t".join(map(str, row)) + "\n" for row in table.rows).encode())
        write(terminal.render(layout.blocks(report, with_profiles=with_profiles)))


def _json(report: Json) -> bytes:
    import json

    return json.dumps(report, indent=2).encode() + b"\n"  # in ASCII, so nothing in it acts on a terminal


def _require_passed(summary: InspectSummary) -> None:
    failed = summary.failures()
    for failure in failed[:_FAILURES_SHOWN]:
        console.say(f"tokcli: failed: {failure}")
    if failed:
        raise InputError(f"{len(failed):,} of {plural(len(summary.checks), 'check')} failed")
