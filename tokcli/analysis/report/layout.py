"""Which sections a report has, and in what order."""

from collections.abc import Iterator

from tokcli.analysis.report import corpus_sections, quality_sections, tokenizer_sections
from tokcli.analysis.report.blocks import Cell, Heading, Section, Table
from tokcli.analysis.report.names import short_names
from tokcli.pipeline.spec import Json
from tokcli.text.readable import readable


def blocks(report: Json, *, with_profiles: bool, with_lists: bool = False) -> Iterator[Section]:
    names = short_names([data["name"] for data in report["tokenizers"]])
    tokenizers = dict(zip(names, report["tokenizers"], strict=True))
    if with_profiles:
        for name, data in tokenizers.items():
            yield from tokenizer_sections.profile(name, data)
        for name, data in zip(names[1:], report["comparisons"], strict=True):
            yield from tokenizer_sections.comparison(names[0], name, data)
    for name, data in tokenizers.items():
        yield from tokenizer_sections.look_ups(name, data)
        if with_lists and (listed := listing(data)):
            yield from (Heading(name), listed)
    for texts in zip(*(data.get("texts", ()) for data in tokenizers.values()), strict=True):
        for name, shown in zip(names, texts, strict=True):
            yield from tokenizer_sections.text(name, shown)
    if report["tokenizers"][0]["corpora"]:
        yield from corpus_sections.corpora(tokenizers)
    yield from quality_sections.sections(tokenizers)
    if "chats" in report["tokenizers"][0]:
        yield from corpus_sections.chats(tokenizers)
    if report.get("checks"):
        yield from (Heading("Checks"), _checks(report["checks"]))


def listing(data: Json) -> Table | None:
    if "merges" in data:
        return tokenizer_sections.merges(data["merges"])
    return tokenizer_sections.entries(data["vocab"]) if "vocab" in data else None


def _checks(results: list[Json]) -> Table:
    rows = []
    for check in dict.fromkeys(result["check"] for result in results):
        passed = [result["passed"] for result in results if result["check"] == check]
        outcome = (
            Cell("passed", "good") if all(passed) else Cell(f"failed on {passed.count(False)} of {len(passed)}", "bad")
        )
        rows.append((readable(check), outcome))
    return Table(("check", "result"), rows, is_text=True)
