"""The inspect command."""

import json
from typing import Any

from tokcli.cli import console
from tokcli.cli.command import Command
from tokcli.core.errors import InputError, UsageError, plural
from tokcli.core.options import Option
from tokcli.engine.pipeline.spec import Json
from tokcli.jobs.inspect import InspectSettings, InspectSummary, inspect
from tokcli.jobs.settings import listed
from tokcli.storage.output import STDOUT, stream_output

_FAILURES_SHOWN = 40


class Inspect(Command[InspectSettings]):
    """Show a tokenizer or a dataset, compare several, measure them on text, and check the figures."""

    examples = (
        "tokcli inspect openai-community/gpt2",
        'tokcli inspect mine.json other.json --text "Hello, 世界" --explain',
        "tokcli inspect --corpus en.txt --corpus fr.txt --sweep --html report.html",
        "tokcli inspect Qwen/Qwen2.5-7B-Instruct --corpus chats.jsonl --chat",
        "tokcli inspect --corpus held-out.txt --check 'bytes_per_token>=3.5'",
        "tokcli inspect shards/ -t my-model/ --contamination test.jsonl",
    )

    common = ("--text", "--corpus", "--check", "--json", "--html")
    kind = InspectSettings
    arguments = Option(
        "Or a dataset. Default: $TOKCLI_TOKENIZER, else ./tokenizer.json.", metavar="TOKENIZER", is_repeatable=True
    )

    def __init__(self, values: dict[str, Any]) -> None:
        if "arguments" in values:
            values["tokenizer"] = (*values.pop("arguments"), *values.get("tokenizer", ()))
        super().__init__(values)

    def run(self) -> None:
        settings, as_json = self.settings(), bool(self.values.get("json"))
        if settings.list and len(listed(settings.tokenizer)) > 1 and not as_json:
            raise UsageError("--list takes one tokenizer; add --json")
        if settings.html == STDOUT and as_json:
            raise UsageError("--json and --html - would both go to stdout; give --html a file")
        with console.progress_bars(wanted=not self.quiet) as progress:
            summary = inspect(settings, progress, is_whole=as_json)
        report = summary.report
        try:
            if as_json:
                with stream_output(STDOUT) as write:
                    write(_json(report))
            elif settings.html != STDOUT and not (self.quiet and (settings.check or settings.html)):
                _print(report, with_profiles=settings.is_overview)
                console.say_all(() if self.quiet else summary.notes)
        finally:  # a reader that has left must not turn a failed check into success
            _require_passed(summary)


def _print(report: Json, *, with_profiles: bool) -> None:
    from tokcli.analysis import sections as layout
    from tokcli.cli import terminal

    if "datasets" in report:
        from tokcli.analysis.datasets import sections

        with stream_output(STDOUT, escapes=False) as write:
            write(terminal.render(sections(report)))
        return
    with stream_output(STDOUT, escapes=False) as write:  # it has colours
        for table in filter(None, map(layout.listing, report["tokenizers"])):
            write("".join("\t".join(map(str, row)) + "\n" for row in table.rows).encode())
        write(terminal.render(layout.blocks(report, with_profiles=with_profiles)))


def _json(report: Json) -> bytes:
    return json.dumps(report, indent=2).encode() + b"\n"  # in ASCII, so nothing in it acts on a terminal


def _require_passed(summary: InspectSummary) -> None:
    failed = summary.failures()
    for failure in failed[:_FAILURES_SHOWN]:
        console.say(f"tokcli: failed: {failure}")
    if failed:
        raise InputError(f"{len(failed):,} of {plural(len(summary.checks), 'check')} failed")
