"""The inspect job for stored datasets."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import orjson

from tokcli.analysis import datasets
from tokcli.analysis.checks import Check
from tokcli.analysis.contamination import Benchmark, ScanTask
from tokcli.core.errors import InputError, UsageError, allowing_lossy, flag, logging_warnings, quote, stop
from tokcli.core.progress import Progress
from tokcli.corpus.blocks import Stream
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.dataset.files import IdFile, open_id_files
from tokcli.dataset.reader import Dataset
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.spec import Json
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor
from tokcli.rows.table import Table
from tokcli.storage.urls import shown

_FIGURES = ("whole", "fits", "documents", "tokens", "longest", "largest_id", "contamination", "contaminated_records")


class Scan:
    """A benchmark's records, ready to be looked for."""

    def __init__(self, name: str, sources: Sequence[Source], options: ReadOptions, ngram: int) -> None:
        records = list(_records(sources, options))
        self._name, self._places = name, [place for place, _ in records]
        self._benchmark = Benchmark([texts for _, texts in records], ngram)
        if self._benchmark.too_short == len(records):
            stop(f"{name} has no record of {ngram} words; check {flag('--field')}, or lower {flag('--ngram')}")

    def search(self, dataset: Dataset, tables: Iterator[Table], jobs: int | None) -> Json:
        assert dataset.pipeline
        benchmark, count, found = self._benchmark, len(self._places), dict[int, Json]()
        task = ScanTask(benchmark, dataset.pipeline, count)
        with closing(LocalExecutor(jobs).map(task, [Stream(task.overlapping(tables))])) as results:
            for record, words, origin, split in (match for matches in results for match in matches):
                found.setdefault(
                    record, self._places[record] | dataset.place(origin) | {"split": split, "words": words}
                )
                task.is_wanted[record] = False
        figures = {"records": count, "too_short": benchmark.too_short, "share": len(found) / max(count, 1)}
        return {"name": self._name, "ngram": benchmark.length, **figures, "found": [found[at] for at in sorted(found)]}


def inspect_dataset(
    path: str, tokenizers: dict[str, Pipeline], benchmark: Scan | None, jobs: int | None, progress: Progress
) -> Json:
    """What would stop any other job is a finding here. One pass serves the figures and the scan."""
    with allowing_lossy(True), logging_warnings(is_shown=False) as (problems, _):
        dataset = Dataset(files := open_id_files([path], None), None)
        fits = [{"name": name} | datasets.fit(dataset, pipeline) for name, pipeline in tokenizers.items()]
        if fitting := next((tokenizers[one["name"]] for one in fits if one["fits"]), None):
            dataset = Dataset(files, fitting)
        elif benchmark:
            raise UsageError(f"{fits[0]['name']} does not fit {path}, since {fits[0]['reason']}; name its tokenizer")
        census = datasets.Census(dataset)
        tables = census.tables(Meter(progress, "reading", _size(files)).advance)
        found = {"contamination": benchmark.search(dataset, tables, jobs)} if benchmark else {}
        deque(tables, maxlen=0)
        report = {"name": shown(path), **datasets.described(dataset), **census.figures(), "tokenizers": fits, **found}
    if benchmark and problems:  # What could not be read may hold any record.
        stop(problems[0])
    return report | {"whole": not problems, "problems": problems}


def _size(files: Sequence[IdFile]) -> int | None:
    """Progress is measured in four bytes for each token."""
    return 4 * sum(file.listing.shard.tokens for file in files if file.listing) if files[0].listing else None


def _records(sources: Sequence[Source], options: ReadOptions) -> Iterator[tuple[Json, list[str]]]:
    """Benchmarks name their fields as they like, so of JSON Lines all strings are taken unless a field is named."""
    for source in sources:
        is_whole = source.suffix in (".jsonl", ".ndjson") and not (
            options.field or options.template or options.input_format
        )
        for raw in Reader(replace(options, input_format="text") if is_whole else options).blocks(source):
            for at, text in enumerate((block := raw.parse()).documents.texts()):
                place = block.locate(at)
                try:
                    texts = (
                        list(_strings(orjson.loads(text)))
                        if is_whole and text.strip()
                        else [text.decode(errors="replace")]
                    )
                except orjson.JSONDecodeError:
                    raise InputError(f"{place}: this is not JSON; mend it") from None
                if text.strip():
                    yield {"record": place.lines_before() + place.line, "file": place.name}, texts


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _strings(item)


def require_figures(checks: Sequence[Check], *, has_tokenizers: bool, has_benchmark: bool) -> None:
    for check in checks:
        if check.figure not in _FIGURES or check.corpus or isinstance(check.limit, str):
            raise UsageError(
                f"{flag('--check')} {quote(check.expression)} is not for a dataset; compare one of "
                f"{', '.join(_FIGURES)}"
            )
        if check.expression.strip() == check.figure and check.figure not in ("whole", "fits"):
            raise UsageError(
                f"{flag('--check')} {quote(check.expression)} has no comparison; quote it, or the shell takes > and <"
            )
        if (check.figure == "fits" and not has_tokenizers) or (check.figure.startswith("contam") and not has_benchmark):
            needed = flag("-t") if check.figure == "fits" else flag("--contamination")
            raise UsageError(f"{flag('--check')}: {check.figure} needs {needed}; add that")


def run_checks(checks: Sequence[Check], data: Json) -> Iterator[Json]:
    found = data.get("contamination", {"share": None, "found": ()})
    figures = data | {"contamination": found["share"], "contaminated_records": len(found["found"])}
    figures["fits"] = all(one["fits"] for one in data["tokenizers"])
    reasons = {
        "whole": next(iter(data["problems"]), None),
        "fits": next((f"{one['name']}: {one['reason']}" for one in data["tokenizers"] if not one["fits"]), None),
    }
    for check in checks:
        yield check.result(data["name"], figures[check.figure], reasons)
