"""Which sections a report has, in what order, and how each is laid out."""

from collections.abc import Callable, Iterator

from tokcli.analysis.layout import (
    Bars,
    Cell,
    Chart,
    Facts,
    Heading,
    Note,
    Section,
    Table,
    Text,
    Tokens,
    corpus_names,
    short_names,
)
from tokcli.analysis.profile import CACHED_PATH, KINDS, UNCACHED_PATH
from tokcli.analysis.quality import RARE_USES
from tokcli.analysis.vocabulary import LONGEST_COUNTED
from tokcli.core.errors import byte_size, plural
from tokcli.engine.pipeline.spec import Json
from tokcli.engine.text.byte_alphabet import readable

_SPECIALS_SHOWN = 6
_BARS = 8
_HARMLESS = ("keeps_history", "one_bos")  # Many good models have these, and tokcli allows for them.
_FOUND_SHOWN = 200
_BACKENDS = {
    CACHED_PATH: "native, with a word cache",
    UNCACHED_PATH: "native, with no word cache, since nothing splits the text",
}

Named = dict[str, Json]  # by a tokenizer's short name

_RANKING = "* is the fewest tokens among those that keep all the text. ! loses text, and is not ranked."
_LISTED = 6

_WASTE = {"unused": "Never used", "rare": f"Used under {RARE_USES} times", "partial": "Parts of characters"}
_EXAMPLES, _LONGEST_EXAMPLE = 6, 24
_BIGRAM_NOTE = (
    "Lower is better. A large gap marks a poor tokenizer, and a small one does not say which makes the better model. "
    "Compare only on the same text, and not with a tokenizer that loses some of it."
)


def profile(name: str, data: Json) -> Iterator[Section]:
    traits = ["byte-level"] * data["byte_level"] + ["byte fallback"] * data["byte_fallback"]
    traits += [plural(data["vocab_size"], "token")] + [plural(data["merge_count"], "merge")] * bool(data["merge_count"])
    traits += [f"{plural(data['superwords'], 'token')} of several words"] if "superwords" in data else []
    parts = {key: ", ".join(stages) or "none" for key, stages in data["pipeline"].items()}
    template = " ".join(data["pipeline"]["template"]) + "; has a chat template" * data["has_chat_template"]
    yield Heading(name)
    yield Facts(
        [
            ("Model", ", ".join((data["model"], *traits))),
            ("Normalizer", parts["normalizer"]),
            ("Pre-tokenizer", parts["pre_tokenizer"]),
            ("Post-processor", template),
            ("Decoder", parts["decoder"]),
            ("Special", _specials(data)),
            *_chat(data["chat"]),
            ("Lossless", _losslessness(data["loss_example"])),
            ("Backend", _BACKENDS.get(data["speed_path"]) or str(data["speed_path"])),
            *(_faults(data) or [("Faults", Cell("none", "good"))]),
        ]
    )
    scripts = list(data["scripts"].items())
    if len(scripts) > _BARS:
        scripts[_BARS - 1 :] = [("the rest", sum(count for _, count in scripts[_BARS - 1 :]))]
    lengths = data["token_lengths"]
    bins = [
        (f"{low}-{low + 1}" if low + 1 < LONGEST_COUNTED else f"{low}+", lengths.get(low, 0) + lengths.get(low + 1, 0))
        for low in range(1, LONGEST_COUNTED, 2)
    ]
    yield Bars([("Tokens by script", scripts), ("By length in characters", bins)])


def _specials(data: Json) -> str:
    ranked = sorted(data["special_tokens"], key=lambda token: not token["roles"])
    shown = [
        f"{token['text']} {token['id']}" + f" ({'/'.join(token['roles']).upper()})" * bool(token["roles"])
        for token in ranked[:_SPECIALS_SHOWN]
    ]
    more = [f"{len(ranked) - _SPECIALS_SHOWN:,} more"] * (len(ranked) > _SPECIALS_SHOWN)
    return ", ".join([*shown, *more] or ["none"]) + f"; {plural(data['added_tokens'], 'other added token')}" * bool(
        data["added_tokens"]
    )


def _chat(chat: Json) -> list[tuple[str, Text]]:
    if chat["parses"] is None:
        return []
    lines: list[Text] = [f"stops at {', '.join(map(readable, chat['stops']))}"] * bool(chat["stops"])
    lines += [why if name in _HARMLESS else Cell(why, "bad") for name, why in chat["findings"].items()]
    return [("" if at else "Chat", line) for at, line in enumerate(lines)]


def _losslessness(loss: Json | None) -> Cell:
    if loss is None:
        return Cell("yes, every test string survives a round trip", "good")
    fate = "cannot be encoded" if loss["decoded"] is None else f"decodes as '{loss['decoded']}'"
    return Cell(f"no: '{loss['text']}' {fate}", "bad")


def _faults(data: Json) -> list[tuple[str, Text]]:
    rows: list[tuple[str, Text]] = []
    for kind, examples in data["fault_examples"].items():
        count = "" if kind.startswith("saved") else f"{data['faults'][kind]:,} "
        more = ", …" * (data["faults"][kind] > len(examples))
        rows.append(("" if rows else "Faults", Cell(f"{count}{KINDS[kind]}: {', '.join(examples)}{more}", "bad")))
    return rows


def comparison(first: str, second: str, data: Json) -> Iterator[Section]:
    examples = f", such as {', '.join(data['moved_examples'])}" * bool(data["moved_ids"])
    yield Heading(f"{second} in place of {first}")
    yield Facts(
        [
            ("Shared tokens", f"{data['shared_tokens']:,}"),
            ("Not shared", f"{data['only_in_first']:,} only in {first}, {data['only_in_second']:,} only in {second}"),
            ("Moved ids", f"{data['moved_ids']:,}{examples}"),
            ("Can replace", Cell(data["verdict"], "good" if data["can_replace"] else "bad")),
            *[("Behaviour", data["difference"] or "the same")] * data["can_replace"],
        ]
    )


def look_ups(name: str, data: Json) -> Iterator[Section]:
    for search in data.get("found", ()):
        yield Heading(f"{name}: {plural(len(search['tokens']), 'token')} with '{readable(search['text'])}'")
        if search["tokens"]:
            yield entries(search["tokens"][:_FOUND_SHOWN])
        if len(search["tokens"]) > _FOUND_SHOWN:
            yield Note(f"These are the first {_FOUND_SHOWN}; --json has them all.")
    if "ids" in data:
        yield Heading(name)
        yield entries(data["ids"])


def entries(tokens: list[Json]) -> Table:
    return Table(
        ("id", "text", "kind"),
        [(str(token["id"]), f"'{token['text']}'", token["kind"]) for token in tokens],
        is_text=True,
    )


def merges(listed: list[Json]) -> Table:
    rows = [(str(merge["rank"]), f"'{merge['left']}'", f"'{merge['right']}'", str(merge["id"])) for merge in listed]
    return Table(("rank", "left", "right", "id"), rows, is_text=True)


def text(name: str, shown: Json) -> Iterator[Section]:
    title = f"{name}: {plural(len(shown['ids']), 'token')}"
    if "labels" in shown:
        title += f", {sum(label >= 0 for label in shown['labels']):,} learned"
    yield Tokens(title, shown["segments"])
    if "stages" in shown:
        yield Facts(
            [(stage["stage"], " ".join(f"'{piece}'" for piece in stage["pieces"])) for stage in shown["stages"]]
        )
        yield Facts([row for word in shown["words"] for row in _word(word)])


def _word(word: Json) -> Iterator[tuple[str, Text]]:
    scores = [f" ({score:.2f})" for score in word.get("scores", ())] or [""] * len(word["tokens"])
    tokens = "  ".join(
        f"'{token['text']}' {token['id']}{score}" for token, score in zip(word["tokens"], scores, strict=True)
    )
    steps: list[Text] = [
        Cell(f"merge {m['rank']}: '{m['left']}' + '{m['right']}' → '{m['result']}'", "dim")
        for m in word.get("merges", ())
    ]
    for at, step in enumerate((*steps, tokens)):
        yield "" if at else f"'{word['word']}'", step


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
        rows = [
            (figure, *(f"{found[figure]:,}" for found in measured)) for figure in ("conversations", "rows", "tokens")
        ]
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


def sections(tokenizers: dict[str, Json]) -> Iterator[Section]:
    first = next(iter(tokenizers.values()))
    corpora = dict(
        zip(
            (one["name"] for one in first["corpora"]),
            corpus_names([one["name"] for one in first["corpora"]]),
            strict=True,
        )
    )
    if "gini" in first:
        rows = [
            (
                name,
                _rounded(data["gini"], 3),
                _rounded(data["worst_ratio"], 2),
                corpora[data["worst"]],
                corpora[data["best"]],
            )
            for name, data in tokenizers.items()
        ]
        yield Heading("Fairness over the parallel corpora")
        yield Table(("", "Gini", "worst ratio", "most tokens", "fewest"), rows)
    if corpora and "bigram_bits_per_byte" in first["corpora"][0]:
        columns = (
            [_rounded(one["bigram_bits_per_byte"], 3) for one in data["corpora"]] for data in tokenizers.values()
        )
        yield Heading("Bits per byte of held-out text, under a bigram model")
        yield Table(
            ("", *tokenizers), list(zip([corpora[one["name"]] for one in first["corpora"]], *columns, strict=True))
        )
        yield Note(_BIGRAM_NOTE)
    for name, data in tokenizers.items():
        if "waste" in data:
            yield Heading(f"{name}: wasted tokens")
            yield Facts(
                [(label, _some_tokens(data["waste"][kind])) for kind, label in _WASTE.items() if kind in data["waste"]]
            )
        if "converts_to" in data:
            losses = data["conversion_losses"]
            yield Heading(f"{name}: converts without loss to")
            yield Facts(
                [
                    (to, Cell(f"no: {readable(losses[to])}", "dim") if to in losses else Cell("yes", "good"))
                    for to in data["converts_to"]
                ]
            )


def _rounded(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _some_tokens(tokens: list[Json]) -> str:
    """The examples are spread over the list, which begins with the longest."""
    texts = (token["text"] for token in tokens[:: -(-len(tokens) // _EXAMPLES) or 1])
    shown = "  ".join(f"'{text[:_LONGEST_EXAMPLE]}{'…' * (len(text) > _LONGEST_EXAMPLE)}'" for text in texts)
    return f"{len(tokens):,}, such as {shown}" if tokens else "none"


def blocks(report: Json, *, with_profiles: bool, with_lists: bool = False) -> Iterator[Section]:
    names = short_names([data["name"] for data in report["tokenizers"]])
    tokenizers = dict(zip(names, report["tokenizers"], strict=True))
    if with_profiles:
        for name, data in tokenizers.items():
            yield from profile(name, data)
        for name, data in zip(names[1:], report["comparisons"], strict=True):
            yield from comparison(names[0], name, data)
    for name, data in tokenizers.items():
        yield from look_ups(name, data)
        if with_lists and (listed := listing(data)):
            yield from (Heading(name), listed)
    for texts in zip(*(data.get("texts", ()) for data in tokenizers.values()), strict=True):
        for name, shown in zip(names, texts, strict=True):
            yield from text(name, shown)
    if report["tokenizers"][0]["corpora"]:
        yield from corpora(tokenizers)
    yield from sections(tokenizers)
    if "chats" in report["tokenizers"][0]:
        yield from chats(tokenizers)
    if report.get("checks"):
        yield from (Heading("Checks"), _checks(report["checks"]))


def listing(data: Json) -> Table | None:
    if "merges" in data:
        return merges(data["merges"])
    return entries(data["vocab"]) if "vocab" in data else None


def _checks(results: list[Json]) -> Table:
    rows = []
    for check in dict.fromkeys(result["check"] for result in results):
        passed = [result["passed"] for result in results if result["check"] == check]
        outcome = (
            Cell("passed", "good") if all(passed) else Cell(f"failed on {passed.count(False)} of {len(passed)}", "bad")
        )
        rows.append((readable(check), outcome))
    return Table(("check", "result"), rows, is_text=True)
