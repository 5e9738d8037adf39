"""tokcli inspect"""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

import orjson

from tokcli.cli import console
from tokcli.cli.options import option
from tokcli.cli.shared_options import ChoosesDocuments, ReadsBareFiles, default_tokenizer, tokenizer_files
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import open_sources
from tokcli.corpus.sources import Source
from tokcli.errors import InputError, UsageError, plural, quote
from tokcli.formats.hf.config import read_chat_template
from tokcli.kernels.blocks import utf8
from tokcli.pipeline.spec import Json
from tokcli.storage.output import check_writable, names_directory, require_file_name, writer

if TYPE_CHECKING:
    from tokcli.jobs.inspect.report import Inspection, Subject

_VOCABULARY, _TEXT, _CORPUS, _OUTPUT = "Vocabulary", "Text", "Corpus", "Output"
_FAILURES_SHOWN = 40


class Inspect(ReadsBareFiles, ChoosesDocuments):
    """Show a tokenizer, compare several, measure them on text, and check the figures."""

    examples = (
        "tokcli inspect openai-community/gpt2",
        'tokcli inspect mine.json other.json --text "Hello, 世界" --explain',
        "tokcli inspect --corpus en.txt --corpus fr.txt --sweep --html report.html",
        "tokcli inspect --corpus held-out.txt --check 'bytes_per_token>=3.5'",
    )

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
    text: Sequence[str] = option(
        "--text", repeatable=True, metavar="STR", group=_TEXT, help="Show its tokens; for a chat record, the loss mask."
    )
    explain: bool = option("--explain", kind=bool, group=_TEXT, help="Show each stage, and each merge.")
    chat: bool = option("--chat", kind=bool, group=_TEXT, help="Take plain text as a user's message.")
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
    sweep: bool = option("--sweep", kind=bool, group=_CORPUS, help="Compression if BPE had stopped sooner.")
    sizes: str | None = option("--sizes", metavar="N,N", group=_CORPUS, help="The vocabulary sizes to sweep.")
    json: bool = option("--json", kind=bool, group=_OUTPUT, help="Print every figure as JSON.")
    html: str | None = option("--html", metavar="FILE", group=_OUTPUT, help="Also write a page with charts.")
    check: Sequence[str] = option(
        "--check", repeatable=True, metavar="EXPR", group=_OUTPUT, help="Exit 1 unless it holds, as 'unk_rate<=0'."
    )

    def run(self) -> None:
        from tokcli.analysis.checks import Check, require_figures, run_checks
        from tokcli.jobs.inspect.report import Inspection, Subject

        self._refuse_conflicts()
        checks, options = list(map(Check.parse, self.check)), self.read_options("line")
        corpora, names = self._corpora(options), [*self.names, *self.more_names] or [default_tokenizer()]
        if self.html:
            self._check_page(self.html, corpora, names)
        inspection = Inspection(
            [Subject(name, self.load_bare(name, literal_special=self.literal_special)) for name in names]
        )
        for subject in inspection.subjects:
            self._look_at(subject)
        for id_ in self.ids:
            if not any(id_ in subject.pipeline.tokens for subject in inspection.subjects):
                last = max(subject.pipeline.vocab_size for subject in inspection.subjects) - 1
                raise InputError(f"no token has the id {id_}, and the last is {last}; look up another")
        if self._is_overview or self.json or self.html or checks:
            inspection.add_profiles()
        if self.sweep or self.sizes:
            inspection.plan_sweep(self._sizes())
        if checks:
            require_figures(checks, inspection.sample(len(corpora)), bool(corpora))
        if corpora:
            with console.progress_bars(wanted=not self.quiet) as progress:
                inspection.add_corpora(corpora, options, self.jobs, progress)
        inspection.report["checks"] = run_checks(checks, inspection.report)
        self._show(inspection)

    @property
    def _is_overview(self) -> bool:
        return not (self.listed or self.find or self.ids or self.text or self.corpus)

    def _refuse_conflicts(self) -> None:
        conflicts = [
            ((self.explain or self.chat or self.chat_template) and not self.text, "--explain and --chat need --text"),
            ((self.sweep or self.sizes or self.per_file) and not self.corpus, "--sweep and --per-file need --corpus"),
            (self.html == "", "--html needs a file's name; give one"),
            (
                self.listed and len([*self.names, *self.more_names]) > 1 and not self.json,
                "--list takes one tokenizer; add --json",
            ),
            ("" in self.find, "--find needs some text; --list vocab shows every token"),
            (list(self.corpus).count("-") > 1, "stdin can be only one corpus; name files for the others"),
            (self.html == "-" and self.json, "--json and --html - would both go to stdout; give --html a file"),
        ]
        for is_present, message in conflicts:
            if is_present:
                raise UsageError(message)
        if not self.corpus:
            self.refuse_input_flags("--corpus")

    def _corpora(self, options: ReadOptions) -> list[tuple[str, list[Source]]]:
        globs = [self.glob if names_directory(path) else () for path in self.corpus]
        if self.glob and not any(globs):
            raise UsageError("--glob narrows a directory, and no --corpus is one; name the directory too")
        corpora = [(path, open_sources([path], glob, options)) for path, glob in zip(self.corpus, globs, strict=True)]
        return [(source.name, [source]) for _, sources in corpora for source in sources] if self.per_file else corpora

    def _check_page(self, path: str, corpora: list[tuple[str, list[Source]]], names: list[str]) -> None:
        if not console.is_stdout(path):
            sources = [source for _, listed in corpora for source in listed]
            files = [file for name in names for file in tokenizer_files(name)]
            console.refuse_to_overwrite(path, sources, [*files, *filter(None, (self.vocab, self.chat_template))])
            require_file_name(path)
            check_writable(path)

    def _sizes(self) -> list[int]:
        try:
            return [int(size) for size in self.sizes.split(",")] if self.sizes else []
        except ValueError:
            raise UsageError(f"--sizes {quote(self.sizes)} is not a list of numbers; write 8000,16000,32000") from None

    def _look_at(self, subject: "Subject") -> None:
        from tokcli.jobs.encode.producers import conversation_json
        from tokcli.jobs.inspect.report import is_conversation

        vocabulary, data = subject.vocabulary, subject.data
        if self.errors == "bytes" and not subject.pipeline.carries_bytes:
            raise UsageError(f"--errors bytes needs a token for every byte, which {subject.name} lacks; use replace")
        if self.listed:
            data[self.listed] = vocabulary.entries() if self.listed == "vocab" else vocabulary.merges()
            if data["model"] != "BPE" and self.listed == "merges":
                raise UsageError(f"{subject.name} is {data['model']}, which has no merges; use --list vocab")
        if self.find:
            data["found"] = [{"text": text, "tokens": vocabulary.entries(vocabulary.find(text))} for text in self.find]
        if self.ids:
            data["ids"] = vocabulary.entries(id_ for id_ in self.ids if id_ in subject.pipeline.tokens)
        template = self.chat_template and read_chat_template(self.chat_template)
        for text in self.text:
            if self.chat or template or is_conversation(text):
                subject.add_conversation(conversation_json(utf8(text)).decode(), template, explain=self.explain)
            else:
                subject.add_text(text, add_special=not self.no_add_special, explain=self.explain)

    def _show(self, inspection: "Inspection") -> None:
        from tokcli.analysis.report import layout, names

        report = inspection.report
        if self.html:
            from tokcli.analysis.report import page

            title = ", ".join(names.short_names([subject.name for subject in inspection.subjects]))
            with console.output(self.html) as write:
                write(page.render(title, layout.blocks(report, with_profiles=True, with_lists=True)))
        try:
            if self.json:
                with console.output(None) as write:
                    write(_json(report))
            elif self.html != "-" and not (self.quiet and (self.check or self.html)):
                self._print(report)
        finally:  # a reader that has left must not turn a failed check into success
            _require_passed(report["checks"])

    def _print(self, report: Json) -> None:
        from tokcli.analysis.report import layout
        from tokcli.cli import terminal

        write = writer(io.FileIO(1, "wb", closefd=False), "<stdout>")  # it has colours, which `output` would escape
        for table in filter(None, map(layout.listing, report["tokenizers"])):
            write("".join("\t".join(map(str, row)) + "\n" for row in table.rows).encode())
        write(terminal.render(layout.blocks(report, with_profiles=self._is_overview)))


def _json(report: Json) -> bytes:
    import json

    return json.dumps(report, indent=2).encode() + b"\n"  # in ASCII, so nothing in it acts on a terminal


def _require_passed(results: list[Json]) -> None:
    failed = [result for result in results if not result["passed"]]
    for result in failed[:_FAILURES_SHOWN]:
        value = (
            f"{result['value']:.6g}" if isinstance(result["value"], float) else orjson.dumps(result["value"]).decode()
        )
        console.say(f"tokcli: failed: {result['check']}, which is {value} for {result['subject']}")
    if failed:
        raise InputError(f"{len(failed):,} of {plural(len(results), 'check')} failed")
