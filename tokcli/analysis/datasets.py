"""What a stored dataset holds, whether it is whole, and which tokenizers fit it."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, pairwise

import numpy as np

from tokcli.analysis.layout import Bars, Cell, Facts, Heading, Note, Section, Table
from tokcli.core.errors import InputError, plural, warn
from tokcli.dataset.files import other_tokenizers
from tokcli.dataset.reader import Dataset
from tokcli.dataset.shards import BinaryShard
from tokcli.engine.decoder import RowDecoder
from tokcli.engine.encoder import EncoderPlan
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.kernels.rows import Rows, drop_ids, lengths_of
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.spec import Json
from tokcli.engine.text.byte_alphabet import readable
from tokcli.rows import table as rows

_PIECES, _PIECE = 256, 256  # of a sample, and the tokens of each
_LEAST_AGREEMENT = 0.97  # A tokenizer gives its own ids again, but for the ends of a piece.
_SHOWN = 20


def fit(dataset: Dataset, pipeline: Pipeline) -> Json:
    """A manifest says whether a tokenizer fits. Without one, the text of a sample has to give the same ids again."""
    if all(file.names_tokenizer for file in dataset.files):
        fits = not any(other_tokenizers(dataset.files, pipeline))
        return {"fits": fits, "reason": "it keeps the manifest's ids" if fits else "the manifest names other tokens"}
    documents = (ids for _, table in dataset.tables() for ids in table.rows().lists())
    pieces = list(islice((ids[at : at + _PIECE] for ids in documents for at in range(0, len(ids), _PIECE)), _PIECES))
    if unknown := {id_ for piece in pieces for id_ in piece} - pipeline.decoder_inputs.keys():
        return {"fits": False, "reason": f"it has no token with the id {max(unknown)}"}
    pieces, decoder = drop_ids(Rows.of(pieces), pipeline.special_ids).lists(), RowDecoder(pipeline)
    texts = [decoder.decode(Rows.of([piece]), b"").decode(errors="ignore").encode() for piece in pieces]
    encoded = EncoderPlan(pipeline).new_encoder().encode(Documents.of(texts)).rows.lists()
    again = [set(pairwise(ids)) for ids in encoded]
    pairs = [pair in own for piece, own in zip(pieces, again, strict=True) for pair in pairwise(piece)]
    share = sum(pairs) / max(len(pairs), 1)
    return {"fits": share >= _LEAST_AGREEMENT, "reason": f"a sample's text gives {share:.0%} of its pairs of ids again"}


class Census:
    """Counts a dataset's documents as they go by. Damage is a warning, and the figures are of what could be read."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._lengths = dataset, np.zeros(64, np.int64)
        self._splits = {file.split: Counter(documents=0, tokens=0) for file in dataset.files}
        self._sources: dict[int, Counter[str]] = {}
        self._begun = self._longest = self._largest = 0

    def tables(self, advance: Callable[[int], None]) -> Iterator[rows.Table]:
        for at, shard in enumerate(self._dataset.shards):
            try:
                for _, table in self._dataset.tables([at]):
                    self._count(table)
                    advance(4 * table.tokens)
                    yield table
                if isinstance(shard, BinaryShard):
                    shard.check_header()
            except InputError as error:
                warn(str(error))

    def _count(self, table: rows.Table) -> None:
        sizes, inputs = lengths_of(table.ends).astype(np.int64), np.asarray(table.origin_runs()[0]) >> rows.LINE_BITS
        numbers, owners, counts = np.unique(inputs, return_inverse=True, return_counts=True)
        for number, count, tokens in zip(
            numbers.tolist(), counts.tolist(), np.bincount(owners, sizes).tolist(), strict=True
        ):
            for figures in (self._splits[table.split], self._sources.setdefault(number, Counter())):
                figures.update(documents=count - table.resumes, tokens=int(tokens))
            if table.split == rows.VAL:
                figures.update(held_out_documents=count - table.resumes, held_out_tokens=int(tokens))
        self._largest = max(self._largest, int(np.frombuffer(table.rows().ids, np.uint32).max(initial=0)))
        sizes[0] += self._begun
        self._begun, self._longest = int(sizes[0]) * table.continues, max(self._longest, int(sizes.max()))
        if not table.continues:
            self._lengths += np.bincount(np.frexp(sizes)[1], minlength=64)

    def figures(self) -> Json:
        by_name, used = dict[str, Counter[str]](), np.flatnonzero(self._lengths).tolist()
        for number, figures in sorted(self._sources.items()):
            by_name.setdefault(self._dataset.inputs[number]["name"], Counter()).update(figures)
        return {
            **{name: sum(split[name] for split in self._splits.values()) for name in ("documents", "tokens")},
            "longest": self._longest,
            "largest_id": self._largest,
            "splits": {name: dict(figures) for name, figures in self._splits.items()},
            "sources": [{"name": name, **figures} for name, figures in by_name.items()],
            "lengths": [
                {"from": 1 << bits >> 1, "to": (1 << bits) - 1, "documents": int(self._lengths[bits])}
                for bits in (range(used[0], used[-1] + 1) if used else ())
            ],
        }


def described(dataset: Dataset) -> Json:
    """Return what the manifest says, or else the first shard."""
    first, pipeline = dataset.shards[0], dataset.pipeline
    listing, (head, tail, *_) = first.file.listing, first.marks
    made_by = listing.manifest.tokenizer if listing and first.file.names_tokenizer else {}
    separator = None
    if marks := tail[-1:] or head[:1]:
        token = pipeline.tokens.get(marks[0]) if pipeline else made_by.get("marks", {}).get(str(marks[0]))
        separator = {"id": marks[0], "token": token, "place": "after" if tail else "before", "is_guessed": not listing}
    dtype = np.dtype(first.header.dtype).name if isinstance(first, BinaryShard) else None
    return {
        "format": first.file.format.name,
        "dtype": first.file.settings.get("dtype", dtype),
        "shards": len(dataset.shards),
        "separator": separator,
        "made_by": {name: made_by[name] for name in ("sha256", "vocab_size")} if made_by else None,
        "has_checksums": all(file.listing for file in dataset.files),
        "has_origins": all(shard.has_origins for shard in dataset.shards),
        "mixture": list(listing.manifest.sources) if listing else [],
    }


def sections(report: Json) -> Iterator[Section]:
    for data in report["datasets"]:
        yield Heading(readable(data["name"]))
        yield Facts(list(_facts(data)))
        yield from (Note(readable(problem)) for problem in data["problems"][:_SHOWN])
        if len(data["splits"]) > 1:
            yield _figures("split", [{"name": name} | figures for name, figures in data["splits"].items()])
        sources = sorted(data["mixture"] or data["sources"], key=lambda source: -source["tokens"])
        yield _figures("source", sources[:_SHOWN])
        if len(sources) > _SHOWN:
            yield Note(f"And {plural(len(sources) - _SHOWN, 'more source')}, which --json lists.")
        lengths = [(f"{one['from']:,} to {one['to']:,}", one["documents"]) for one in data["lengths"]]
        yield from [Bars([("Documents by their tokens", lengths)])] * bool(lengths)
        if found := data.get("contamination"):
            yield from _contamination(found)


def _facts(data: Json) -> Iterator[tuple[str, str | Cell]]:
    yield "Format", ", ".join(filter(None, (data["format"], data["dtype"], plural(data["shards"], "shard"))))
    yield "Documents", f"{data['documents']:,}, the longest with {plural(data['longest'], 'token')}"
    yield "Tokens", f"{data['tokens']:,}"
    if mark := data["separator"]:
        token = f"{readable(mark['token'])} ({mark['id']})" if mark["token"] else f"the id {mark['id']}"
        yield "Separator", f"{token} {mark['place']} each document" + ", as it seems" * mark["is_guessed"]
    else:
        yield "Separator", "none"
    if made_by := data["made_by"]:
        yield "Made by", f"a tokenizer of {plural(made_by['vocab_size'], 'token')}, hash {made_by['sha256'][:12]}"
    for one in data["tokenizers"]:
        verdict = f"{readable(one['name'])}: {one['reason']}"
        yield ("Fits", Cell(verdict, "good")) if one["fits"] else ("Does not fit", Cell(verdict, "bad"))
    evidence = "yes, by its checksums" if data["has_checksums"] else "yes, by its sizes; it has no checksums"
    yield "Whole", Cell(evidence, "good") if data["whole"] else Cell("no", "bad")


def _figures(title: str, entries: list[Json]) -> Table:
    total = max(sum(entry["tokens"] for entry in entries), 1)
    lines = [
        (
            readable(one["name"]),
            f"{one['documents']:,}",
            f"{one['tokens']:,}",
            f"{one.get('share', one['tokens'] / total):.1%}",
        )
        for one in entries
    ]
    return Table((title, "documents", "tokens", "share"), lines)


def _contamination(found: Json) -> Iterator[Section]:
    yield Heading(f"Contamination by {readable(found['name'])}")
    figures = f"{len(found['found']):,} of {plural(found['records'], 'record')} ({found['share']:.1%})"
    short = [("Too short to tell", plural(found["too_short"], "record"))] * bool(found["too_short"])
    yield Facts(
        [(f"Share {plural(found['ngram'], 'word')}", Cell(figures, "bad" if found["found"] else "good")), *short]
    )
    lines = [
        (str(one["record"]), readable(f"{one['source']}:{one['line']}"), one["split"], readable(one["words"]))
        for one in found["found"][:_SHOWN]
    ]
    yield from [Table(("record", "first in", "split", "words"), lines, is_text=True)] * bool(lines)
    if len(found["found"]) > _SHOWN:
        yield Note(f"And {len(found['found']) - _SHOWN:,} more, which --json lists.")
