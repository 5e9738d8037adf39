"""The inspect job: from its settings to its report."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import orjson

from tokcli.analysis.layout import short_names
from tokcli.core.errors import InputError, UsageError, flag, note, quote
from tokcli.core.options import TOKENIZER, declared, number, option, repeated, switch
from tokcli.core.progress import Progress, no_progress
from tokcli.corpus.listing import has_members
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source
from tokcli.engine.kernels.blocks import utf8
from tokcli.formats.hf_config import read_chat_template, read_tools
from tokcli.jobs.inputs import open_inputs, tables_in
from tokcli.jobs.running import Summary, protect_inputs, run_job
from tokcli.jobs.settings import (
    OUTPUT,
    TURNS,
    ByPath,
    CorpusSettings,
    Inputs,
    LoadSettings,
    Texts,
    TokenizerName,
    listed,
    optional_path,
    paths_in,
    tokenizer_files,
    tokenizer_name,
)
from tokcli.storage.files import StrPath
from tokcli.storage.output import STDOUT, atomic_output, check_writable, require_file_name
from tokcli.storage.urls import shown

if TYPE_CHECKING:
    from tokcli.analysis.report import Subject
    from tokcli.rows.chat.encoder import ChatOptions

Corpora = list[tuple[str, list[Source]]]

_BY_LINES = "Line ends, BOS and EOS are not counted; --unit file counts the line ends, as encode --count does"
_VOCABULARY, _TEXT, _CORPUS, _DATASET = "Vocabulary", "Text", "Corpus", "Dataset"
_SIZES = (int, list)  # In the settings, `list` is a field.
_EXTRAS = ("waste", "formats", "parallel", "bigram")


@dataclass(frozen=True, eq=False, repr=False)
class InspectSettings(CorpusSettings, LoadSettings):
    """The flags of the inspect job."""

    tokenizer: "TokenizerName | Sequence[TokenizerName] | None" = option(
        "One more to look at.", TOKENIZER, "NAME", flags=("-t", "--tokenizer"), is_repeatable=True, names="tokenizer"
    )
    _: KW_ONLY
    list: str | None = option("One on each line.", _VOCABULARY, choices=("vocab", "merges"))
    find: Texts = repeated("The tokens that hold this.", _VOCABULARY, "TEXT")
    id: int | Sequence[int] = repeated("This id's token.", _VOCABULARY, "N", kind=int)
    waste: bool = switch("Tokens that are unused, rare or parts of characters.", _VOCABULARY)
    formats: bool = switch("The formats that hold it without loss.", _VOCABULARY)

    text: Texts = repeated("Show its tokens; for a chat record, the loss mask.", _TEXT, "STR")
    explain: bool = switch("Show each stage, and each merge.", _TEXT)
    chat: bool = switch("The corpus is conversations, or the text is a user's message.", _TEXT)
    chat_template: StrPath | None = option("In place of the model's own.", _TEXT, "FILE", names="path")
    tools: StrPath | None = option("JSON tools, for records that have none.", _TEXT, "FILE", names="path")
    turns: str | None = option("Which answers get labels, as in encode.", _TEXT, choices=TURNS)
    chat_var: ByPath = repeated("A variable for the chat template: JSON, else a string.", _TEXT, "NAME=VALUE")
    allow_special: Texts = repeated("A message may spell this token, or all.", _TEXT, "TOKEN")
    no_add_special: bool = switch("Leave out the post-processor's tokens.", _TEXT)
    literal_special: bool = switch("Treat special tokens as plain text.", _TEXT)

    corpus: Inputs = repeated("A file, a directory or - to measure on.", _CORPUS, "PATH", names="path")
    per_file: bool = switch("Each file of a directory is a corpus.", _CORPUS)
    parallel: bool = switch("They are translations; show how fairly each is treated.", _CORPUS)
    bigram: bool = switch("Bits per byte of a bigram model.", _CORPUS)
    sweep: bool = switch("Compression if BPE had stopped sooner.", _CORPUS)
    sizes: str | Sequence[int] | None = option("The vocabulary sizes to sweep.", _CORPUS, "N,N", also=_SIZES)

    contamination: StrPath | None = option(
        "Find this benchmark's records in the dataset.", _DATASET, "FILE", names="path"
    )
    ngram: int = number(
        "The words that they have to share.",
        _DATASET,
        default=13,
        within=(1, 1000),
        needs=("contamination",),
    )

    json: ClassVar[bool] = switch("Print every figure as JSON.", OUTPUT)
    html: StrPath | None = option("Also write a page with charts.", OUTPUT, "FILE", names="path")
    check: Texts = repeated("Exit 1 unless it holds, as 'unk_rate<=0'.", OUTPUT, "EXPR")

    @property
    def has_chats(self) -> bool:
        """This says whether the corpus is one of conversations. With --text, --chat is for that alone."""
        return bool(self.corpus and (self.chat or self.chat_template) and not listed(self.text))

    @property
    def is_overview(self) -> bool:
        return not (self.list or self.find or listed(self.id) or self.text or self.corpus or self.waste or self.formats)


@dataclass(kw_only=True, eq=False)
class InspectSummary(Summary):
    """The report of the inspect job, and the outcome of its checks."""

    checks: list[dict[str, Any]]
    report: dict[str, Any] = field(repr=False)  # what --json prints

    def failures(self) -> list[str]:
        """Describe each check that failed, with the value that it found."""
        return [
            f"{check['check']}, which is {_shown_value(check['value'])} for {check['subject']}"
            + (f": {check['reason']}" if check.get("reason") else "")
            for check in self.checks
            if not check["passed"]
        ]


def _shown_value(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else orjson.dumps(value).decode()


def inspect(settings: InspectSettings, progress: Progress = no_progress, *, is_whole: bool = True) -> InspectSummary:
    """Unless the report `is_whole`, it has the profiles only where they are shown or checked."""
    summary = run_job(settings, partial(_inspect, settings, progress, is_whole))
    summary.report["notes"] = summary.notes
    return summary


def _inspect(settings: InspectSettings, progress: Progress, is_whole: bool) -> InspectSummary:
    # These bring NumPy, which would add 130 ms to the help and to the other jobs' start.
    from tokcli.analysis.checks import Check, require_figures, run_checks
    from tokcli.analysis.report import Inspection, Subject, as_findings
    from tokcli.rows.chat.encoder import ChatOptions
    from tokcli.rows.chat.layouts import template_variables

    if paths := _datasets_among(listed(settings.tokenizer)):
        return _inspect_datasets(settings, paths, progress)
    if settings.contamination:
        raise UsageError(
            f"{flag('--contamination')} searches a dataset; name one that tokcli encode or another tool wrote"
        )
    _refuse_conflicts(settings)
    checks, options = list(map(Check.parse, listed(settings.check))), _read_options(settings)
    corpora, tokenizers = _corpora(settings), listed(settings.tokenizer) or (tokenizer_name(None),)
    extras = {named for named in _EXTRAS if getattr(settings, named) or any(check.flag == named for check in checks)}
    _require_corpora(extras, 0 if settings.has_chats else len(corpora))
    for check in checks:
        check.require_corpus([name for name, _ in corpora])
    sources, page = [source for _, found in corpora for source in found], optional_path(settings.html)
    protect_inputs(
        [page],
        sources,
        [*tokenizer_files(*tokenizers), settings.vocab, settings.chat_template, settings.tools, settings.config],
    )
    if page:
        require_file_name(page)
        check_writable(page)
    names = [shown(tokenizer_name(one) or "") or f"tokenizer {number}" for number, one in enumerate(tokenizers, 1)]
    pipelines = (settings.load(one, literal_special=settings.literal_special) for one in tokenizers)
    template = (path := optional_path(settings.chat_template)) and read_chat_template(path)
    variables = {"tools": settings.tools and read_tools(os.fspath(settings.tools))} | template_variables(
        settings.chat_var
    )
    chat = ChatOptions(add_special=not settings.no_add_special, turns=settings.turns, variables=variables)
    with as_findings():
        named, allowed = zip(names, pipelines, strict=True), listed(settings.allow_special)
        inspection = Inspection([Subject(*one, template, allowed) for one in named], extras)
        for subject in inspection.subjects:
            _look_at(settings, subject, chat)
        if is_whole or settings.is_overview or page or checks:
            inspection.add_profiles()
    for id_ in listed(settings.id):
        if not any(id_ in subject.pipeline.tokens for subject in inspection.subjects):
            last = max(subject.pipeline.vocab_size for subject in inspection.subjects) - 1
            raise InputError(f"no token has the id {id_}, and the last is {last}; look up another")
    inspection.add_vocabulary_extras()
    if settings.sweep or settings.sizes:
        inspection.plan_sweep(_sizes(settings.sizes))
    if checks:
        require_figures(checks, inspection.sample(has_chats=settings.has_chats), bool(corpora))
    if settings.has_chats:
        inspection.add_chats(corpora, options, chat, settings.jobs, progress)
    elif corpora:
        inspection.add_corpora(corpora, options, settings.jobs, progress)
    report = inspection.report
    report["checks"] = run_checks(checks, report)
    if page:
        _write_page(page, names, report)
    figures = ("name", "documents", "bytes", "tokens")
    first = report["tokenizers"][0]
    measured = first["corpora"] + [chats | {"documents": chats["conversations"]} for chats in first.get("chats", ())]
    read = [{name: corpus[name] for name in figures} for corpus in measured]
    has_lines = any(options.format_of(source.suffix).is_text and not source.options for source in sources)
    if has_lines and settings.unit is None and settings.separator is None:
        note(_BY_LINES)
    return InspectSummary(
        checks=report["checks"],
        report=report,
        sources=read,
        files=[page] if page and page != STDOUT else [],
    )


def _datasets_among(names: Sequence[Any]) -> list[Any]:
    from tokcli.dataset.files import holds_dataset

    return [name for name in names if isinstance(name, str | os.PathLike) and holds_dataset(os.fspath(name))]


def _inspect_datasets(settings: InspectSettings, paths: list[Any], progress: Progress) -> InspectSummary:
    from tokcli.analysis import datasets, page
    from tokcli.analysis.checks import Check
    from tokcli.jobs import inspect_dataset as job

    for name, spec in declared(InspectSettings).items():
        if spec.group in (_VOCABULARY, _TEXT, _CORPUS) and getattr(settings, name) != spec.default:
            raise UsageError(f"{spec.named} is for tokenizers, and {paths[0]} is a dataset; leave it out")
    if not (benchmark := optional_path(settings.contamination)):
        settings.refuse_input_options(flag("--contamination"))
    given = [one for one in listed(settings.tokenizer) if one not in paths] or [tokenizer_name(None)] * bool(benchmark)
    checks, html = list(map(Check.parse, listed(settings.check))), optional_path(settings.html)
    job.require_figures(checks, has_tokenizers=bool(given), has_benchmark=bool(benchmark))
    sources = open_inputs(settings, benchmark, _read_options)
    protect_inputs([html], sources, [*tokenizer_files(*given), *paths])
    names = (shown(tokenizer_name(one) or "") or f"tokenizer {at}" for at, one in enumerate(given, 1))
    tokenizers = dict(zip(names, map(settings.load, given), strict=True))
    scan = job.Scan(shown(benchmark), sources, _read_options(settings), settings.ngram) if benchmark else None
    found = [job.inspect_dataset(os.fspath(path), tokenizers, scan, settings.jobs, progress) for path in paths]
    report = {"datasets": found, "checks": [result for data in found for result in job.run_checks(checks, data)]}
    if html:
        with atomic_output(html) as write:
            write(page.render(found[0]["name"], datasets.sections(report)))
    read = [
        {"name": one["name"], "documents": one["documents"], "bytes": None, "tokens": one["tokens"]} for one in found
    ]
    return InspectSummary(
        checks=report["checks"], report=report, sources=read, files=[html] if html and html != STDOUT else []
    )


def _refuse_conflicts(settings: InspectSettings) -> None:
    needs_text = settings.explain or (settings.chat and not settings.corpus)
    conflicts = [
        (
            needs_text and not listed(settings.text),
            f"{flag('--explain', True)} and {flag('--chat', True)} need {flag('--text')}; {flag('--chat', True)} "
            f"takes a {flag('--corpus')} too",
        ),
        (
            settings.has_chats
            and (settings.sweep or settings.sizes or settings.template or settings.errors == "bytes"),
            f"{flag('--sweep', True)}, {flag('--template')} and {flag('--errors', 'bytes')} are for plain text; leave "
            f"out {flag('--chat', True)}",
        ),
        (
            (settings.sweep or settings.sizes or settings.per_file) and not settings.corpus,
            f"{flag('--sweep', True)} and {flag('--per-file', True)} need {flag('--corpus')}",
        ),
        (settings.html == "", f"{flag('--html')} needs a file's name; give one"),
        ("" in listed(settings.find), f"{flag('--find')} needs some text; {flag('--list', 'vocab')} shows every token"),
        (paths_in(settings.corpus).count("-") > 1, "stdin can be only one corpus; name files for the others"),
    ]
    for is_present, message in conflicts:
        if is_present:
            raise UsageError(message)
    if not settings.corpus:
        settings.refuse_input_options(flag("--corpus"))


def _require_corpora(extras: set[str], count: int) -> None:
    if "bigram" in extras and not count:
        raise UsageError(f"{flag('--bigram', True)} is measured on plain text; add {flag('--corpus')}")
    if "parallel" in extras and count < 2:
        raise UsageError(
            f"{flag('--parallel', True)}, gini and worst_ratio compare translations of one text; give a "
            f"{flag('--corpus')} for each, or add {flag('--per-file', True)}"
        )


def _read_options(settings: InspectSettings) -> ReadOptions:
    return replace(settings.read_options(), whole_records=settings.has_chats)


def _corpora(settings: InspectSettings) -> Corpora:
    """Each source is measured by itself and whole, so a mixture's weights and budgets do not matter here."""
    tables, paths = tables_in(settings.corpus), paths_in(settings.corpus)
    globs = [listed(settings.glob) if has_members(path) else () for path in paths]
    if settings.glob and not any(globs):
        raise UsageError(
            f"{flag('--glob')} narrows a directory, and no {flag('--corpus')} is one; name the directory too"
        )
    corpora = [
        (shown(path), open_inputs(replace(settings, glob=glob), [table], _read_options))
        for path, table, glob in zip(paths, tables, globs, strict=True)
    ]
    return [(source.name, [source]) for _, sources in corpora for source in sources] if settings.per_file else corpora


def _sizes(sizes: str | Sequence[int] | None) -> list[int]:
    try:
        return list(map(int, sizes.split(",") if isinstance(sizes, str) else listed(sizes))) if sizes else []
    except (TypeError, ValueError):
        raise UsageError(f"{flag('--sizes')} {quote(sizes)} is not a list of numbers; write 8000,16000,32000") from None


def _look_at(settings: InspectSettings, subject: "Subject", chat: "ChatOptions") -> None:
    from tokcli.analysis.report import is_conversation
    from tokcli.rows.chat.task import conversation_json

    vocabulary, data, ids = subject.vocabulary, subject.data, listed(settings.id)
    if settings.errors == "bytes" and not subject.pipeline.carries_bytes:
        raise UsageError(
            f"{flag('--errors', 'bytes')} needs a token for every byte, which {subject.name} lacks; use replace"
        )
    if settings.list:
        data[settings.list] = vocabulary.entries() if settings.list == "vocab" else vocabulary.merges()
        if data["model"] != "BPE" and settings.list == "merges":
            raise UsageError(f"{subject.name} is {data['model']}, which has no merges; use {flag('--list', 'vocab')}")
    if texts := listed(settings.find):
        data["found"] = [{"text": text, "tokens": vocabulary.entries(vocabulary.find(text))} for text in texts]
    if ids:
        data["ids"] = vocabulary.entries(id_ for id_ in ids if id_ in subject.pipeline.tokens)
    for text in listed(settings.text):
        if settings.chat or subject.template or is_conversation(text):
            subject.add_conversation(conversation_json(utf8(text)).decode(), chat, explain=settings.explain)
        else:
            subject.add_text(text, add_special=not settings.no_add_special, explain=settings.explain)


def _write_page(path: str, names: list[str], report: dict[str, Any]) -> None:
    from tokcli.analysis import page
    from tokcli.analysis import sections as layout

    with atomic_output(path) as write:
        write(page.render(", ".join(short_names(names)), layout.blocks(report, with_profiles=True, with_lists=True)))
