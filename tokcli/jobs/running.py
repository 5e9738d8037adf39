"""What every job does around its own work: it logs warnings, protects its inputs, and gives a summary."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from tokcli.core.background import Background
from tokcli.core.errors import (
    TokcliError,
    UsageError,
    allowing_lossy,
    flag,
    logging_warnings,
    spelling_options,
    stop_if_strict,
)
from tokcli.corpus.blocks import Totals
from tokcli.corpus.sources import COPY_OF_DATASET, STDIN, Source
from tokcli.jobs.settings import JobSettings, optional_path, path_of
from tokcli.storage import files
from tokcli.storage.files import StrPath
from tokcli.storage.output import (
    STDOUT,
    Writer,
    atomic_output,
    check_writable,
    is_stream,
    large_output,
    remove,
    require_file_name,
)
from tokcli.storage.urls import shown

SUMMARY_FORMAT, SUMMARY_VERSION = "tokcli-summary", 1

_summary_path: ContextVar[list[str]] = ContextVar("summary")  # it is emptied if the path turns out to be an input


@dataclass(kw_only=True, eq=False, repr=False)
class Summary:
    """The figures of a job that has ended. `to_dict` gives what `--summary` writes."""

    files: list[str] = field(default_factory=list)  # that were written
    sources: list[dict[str, Any]] = field(default_factory=list)  # each input's name, documents, bytes and tokens
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        """The time is left out, so that the same run gives the same file."""
        own = fields(self)[len(fields(Summary)) :]
        names = [entry.name for entry in (*own, *fields(Summary)) if entry.repr and entry.name != "seconds"]
        return {"format": SUMMARY_FORMAT, "version": SUMMARY_VERSION} | {name: getattr(self, name) for name in names}


Result = TypeVar("Result", bound=Summary)


def run_job(settings: JobSettings, work: Callable[[], Result]) -> Result:
    """If the job fails, the summary's file has its error and its warnings."""
    started, path = time.monotonic(), optional_path(settings.summary)
    with (
        spelling_options("keywords"),
        allowing_lossy(bool(settings.allow_lossy)),
        logging_warnings(is_strict=settings.strict) as (warnings, notes),
    ):
        if path is not None:
            require_file_name(path)
            check_writable(path)
        token = _summary_path.set(paths := [] if path is None else [path])
        try:
            settings.require_valid()
            summary = work()
            stop_if_strict()
        except TokcliError as error:
            # Before the inputs have been looked at, a file that is already there may be one of them.
            if paths and (is_stream(paths[0]) or _is_summary(paths[0])):
                _write_summary(paths[0], Summary(warnings=warnings).to_dict() | {"error": str(error)})
            raise
        finally:
            _summary_path.reset(token)
        summary.notes += notes
        summary.warnings, summary.seconds = list(warnings), time.monotonic() - started
        if path is not None:
            _write_summary(path, summary.to_dict() | {"error": None})
    return summary


def _is_summary(path: str) -> bool:
    return not files.exists(path) or not files.size(path) or SUMMARY_FORMAT.encode() in files.read_start(path, 64)


def _write_summary(path: str, content: dict[str, Any]) -> None:
    with logging_warnings(), atomic_output(path) as write:
        write(json.dumps(content, indent=2).encode() + b"\n")


def sources_summary(names: Sequence[str], totals: Totals, *, has_tokens: bool = True) -> list[dict[str, Any]]:
    rows = ((name, *totals.by_input.get(number, (0, 0, 0))) for number, name in enumerate(names))
    return [
        {"name": _source_name(name), "documents": documents, "bytes": size} | {"tokens": tokens if has_tokens else None}
        for name, documents, size, tokens in rows
    ]


def _source_name(name: str) -> str:
    return "<stdin>" if name == STDIN else COPY_OF_DATASET if name.endswith(COPY_OF_DATASET) else shown(name)


def protect_inputs(
    outputs: Iterable[str | None], sources: Sequence[Source], others: Iterable[StrPath | None] = ()
) -> None:
    """Refuse an output, the summary's file included, that is also an input."""
    named, summary = list(filter(None, outputs)), _summary_path.get([])
    if summary and summary[0] in named:
        path = summary.pop()
        raise UsageError(f"{flag('--summary')} and the output are both {path}; give the summary another file")
    existing = {
        identity: path for path in (*named, *summary) if (identity := files.identity(1 if path == STDOUT else path))
    }
    if not existing:
        return
    inputs = {source.file.identity for source in sources if source.file}
    inputs |= {files.identity(path_of(path)) for path in others if path}
    for identity in existing.keys() & inputs:
        summary.clear()
        name = "stdout" if existing[identity] == STDOUT else existing[identity]
        raise UsageError(f"{name} is an input too, and would be lost; write to another file")


@contextlib.contextmanager
def plain_output(path: str, background: Background, *, syncs: bool) -> Iterator[Writer]:
    """Open an output that has no manifest. If the file that it replaces had one, that goes too."""
    outdated: list[str] = []
    if files.is_file(path) and not is_stream(path):
        from tokcli.dataset.transaction import outdated_by

        outdated = outdated_by(path)

    def remove_outdated() -> None:
        stop_if_strict()
        for name in outdated:
            remove(name)

    with large_output(path, background, syncs=syncs, before_publishing=remove_outdated) as writer:
        yield writer
