"""The layout of what is measured on corpora."""

from collections.abc import Callable, Iterator

from tokcli.analysis.report.blocks import Bars, Cell, Chart, Facts, Heading, Note, Section, Table, Text
from tokcli.analysis.report.names import corpus_names
from tokcli.errors import byte_size, plural
from tokcli.pipeline.spec import Json
from tokcli.text.readable import readable

Named = dict[str, Json]  # by a tokenizer's short name

_RANKING = "* is the fewest tokens among those that keep all the text. ! loses text, and is not ranked."
_LISTED = 6


def corpora(tokenizers: Named) -> Iterator[Section]:
    first = next(iter(tokenizers.values()))
    names = corpus_names([corpus["name"] for corpus in first["corpora"]])
    if len(names) > 1:
        yield from _by_corpus(tokenizers, names)
    overall = {name: data.get("all_corpora") or data["corpora"][0] for name, data in tokenizers.items()}
    yield from _details(names[0] if len(names) == 1 else "All corpora", overall)
    if swept := {name: data for name, data in tokenizers.items() if "sweep" in overall[name]}:
        yield from _sweep(swept, overall, names)


def chats(tokenizers: Named) -> Iterator[Section]:
    by_corpus = list(zip(*(data["chats"] for data in tokenizers.values()), strict=True))
    for name, measured in zip(corpus_names([each[0]["name"] for each in by_corpus]), by_corpus, strict=True):
        rows = [(figure, *(f"{found[figure]:,}" for found in measured)) for figure in ("conversations", "tokens")]
        rows.append(("labelled", *(percent(found["labelled_share"]) for found in measured)))
        for key in measured[0]["lengths"]:
            label = {"min": "shortest", "max": "longest"}.get(key, f"{key[1:]}% fit in")
            rows.append((label, *(f"{found['lengths'][key]:,}" for found in measured)))
        yield from (Heading(name), Table(("", *tokenizers), rows))


def percent(share: float | None, digits: int = 1) -> str:
    """Rounding never hides that something was lost."""
    if share is None or share in (0, 1):
        return "-" if share is None else f"{share:.0%}"
    step = 10 ** -(digits + 2)
    return (
        f"<{step:.{digits}%}"
        if share < step
        else f">{1 - step:.{digits}%}"
        if share > 1 - step
        else f"{share:.{digits}%}"
    )


def _decimal(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _tokens(corpus: Json, is_ranked: bool, grouping: str = ",") -> Cell:
    mark, tone = (
        ("!", "bad") if corpus["loses_text"] else ("*", "good") if corpus["is_best"] and is_ranked else (" ", "")
    )
    return Cell(f"{corpus['tokens']:{grouping}}{mark}", tone)


def _rate(share: float | None, ideal: int, digits: int = 1) -> Cell:
    return Cell(percent(share, digits), "dim" if share == ideal else "bad")


def _by_corpus(tokenizers: Named, names: list[str]) -> Iterator[Section]:
    def table(header: tuple[str, ...], cells: Callable[[Json], tuple[Text, ...]]) -> Table:
        rows = [
            (name, *(cell for data in tokenizers.values() for cell in cells(data["corpora"][at])))
            for at, name in enumerate(names)
        ]
        return Table(("", *header * len(tokenizers)), rows, list(tokenizers), len(header))

    yield Heading("Tokens, unknown tokens, and the documents that survive a round trip")
    yield table(
        ("tokens", "unk", "trip"),
        lambda c: (_tokens(c, len(tokenizers) > 1, ""), _rate(c["unk_rate"], 0, 0), _rate(c["round_trip_rate"], 1, 0)),
    )
    yield Note(_RANKING)
    yield Heading(f"Tokens relative to {names[0]}, bytes per token, and tokens per word")
    series = {
        name: [(at, c["parity"] or 0) for at, c in enumerate(data["corpora"])] for name, data in tokenizers.items()
    }
    yield Chart("Parity by corpus", "", f"tokens relative to {names[0]}", series, categories=names)  # type: ignore[arg-type]
    yield table(
        ("rel.", "B/tok", "/word"),
        lambda c: tuple(_short(c[key]) for key in ("parity", "bytes_per_token", "tokens_per_word")),
    )


def _short(value: float | None) -> str:
    return _decimal(value) if value is None or value < 10 else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _details(title: str, corpora: Named) -> Iterator[Section]:
    first = next(iter(corpora.values()))
    rows: dict[str, Callable[[Json], Text]] = {
        "Tokens": lambda c: _tokens(c, len(corpora) > 1),
        "Bytes per token": lambda c: _decimal(c["bytes_per_token"]),
        "Characters per token": lambda c: _decimal(c["characters_per_token"]),
        "Tokens per word": lambda c: _decimal(c["tokens_per_word"]),
        "Unknown tokens": lambda c: _rate(c["unk_rate"], 0, 2),
        "Byte fallback": lambda c: percent(c["byte_fallback_rate"], 2),
        "Dropped characters": lambda c: Cell(
            f"{c['dropped_characters']:,}", "bad" if c["dropped_characters"] else "dim"
        ),
        "Round trip": lambda c: _rate(c["round_trip_rate"], 1, 2),
        "Vocabulary used": lambda c: percent(c["vocab_use"]),
        "Rényi efficiency": lambda c: "-" if c["renyi_efficiency"] is None else f"{c['renyi_efficiency']:.3f}",
    }
    lengths = [
        (f"Length, {key}", *(f"{c['lengths'][key]:,}" for c in corpora.values()))
        for key in ("p50", "p90", "p99", "max")
    ]
    sizes = plural(first["documents"], "document"), byte_size(first["bytes"]), plural(first["words"], "word")
    yield Heading(f"{title}: {', '.join(sizes)}")
    yield Table(("", *corpora), [*((label, *map(cell, corpora.values())) for label, cell in rows.items()), *lengths])
    if title != "All corpora" and (len(corpora) > 1 or first["loses_text"]):
        yield Note(_RANKING)
    curves = {name: [(rank, count) for rank, count in c["rank_frequency"]] for name, c in corpora.items()}
    yield Chart("Rank against frequency", "rank of the token", "uses", curves, log_y=True)
    bins = {name: [(b["to"] + 1, b["documents"]) for b in c["length_histogram"]] for name, c in corpora.items()}
    yield Chart("Document lengths", "tokens: under this, and at least half of it", "documents", bins)
    for name, corpus in corpora.items():
        yield Heading(f"{name} on {title[0].lower() + title[1:] if title == 'All corpora' else title}")
        yield Facts(list(_examples(corpus)))
        histogram = [
            (f"{b['from']:,}-{b['to']:,}" if b["to"] > 1 else str(b["to"]), b["documents"])
            for b in corpus["length_histogram"]
        ]
        yield Bars([("Documents by length in tokens", histogram)])


def _examples(corpus: Json) -> Iterator[tuple[str, Text]]:
    for label, key in (("Most used", "most_used"), ("Least used", "least_used")):
        yield label, "  ".join(f"'{token['text']}' ×{token['count']:,}" for token in corpus[key][:_LISTED])
    if failure := corpus["round_trip_failure"]:
        yield "First failure", readable(failure["place"].rpartition("/")[2])
        yield "  text", f"'{failure['text']}'"
        yield "  decoded", Cell(f"'{failure['decoded']}'", "bad")


def _sweep(tokenizers: Named, overall: Named, corpora: list[str]) -> Iterator[Section]:
    curves = {
        name: [(p["vocab_size"], p["bytes_per_token"] or 0) for p in overall[name]["sweep"]] for name in tokenizers
    }
    yield Chart("Compression against vocabulary size", "tokens in the vocabulary", "bytes per token", curves)
    for name, data in tokenizers.items():
        points, whole = overall[name]["sweep"], overall[name]["tokens"] or 1
        rows = [
            (
                f"{p['vocab_size']:,}",
                f"{p['tokens']:,}",
                _decimal(p["bytes_per_token"]),
                f"{p['tokens'] / whole - 1:+.1%}",
            )
            for p in points
        ]
        yield Heading(f"{name} with fewer merges")
        yield Table(("Vocabulary", "tokens", "bytes per token", "change"), rows)
        if len(corpora) > 1:
            each = ([_decimal(point["bytes_per_token"]) for point in corpus["sweep"]] for corpus in data["corpora"])
            yield Heading(f"{name} with fewer merges: bytes per token of each corpus")
            yield Table(
                ("", *(row[0] for row in rows)), [(one, *cells) for one, cells in zip(corpora, each, strict=True)]
            )
        if not data["sweep_is_exact"]:
            yield Note("These are estimates: the merges are not in an order that training gives.")
