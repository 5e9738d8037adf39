"""The layout of what needs no corpus: profiles, comparisons, look-ups and texts."""

from collections.abc import Iterator

from tokcli.analysis.faults import KINDS
from tokcli.analysis.profile import CACHED_PATH, UNCACHED_PATH
from tokcli.analysis.report.blocks import Bars, Cell, Facts, Heading, Note, Section, Table, Text, Tokens
from tokcli.analysis.vocabulary import LONGEST_COUNTED
from tokcli.errors import plural
from tokcli.pipeline.spec import Json
from tokcli.text.readable import readable

_SPECIALS_SHOWN = 6
_BARS = 8
_FOUND_SHOWN = 200
_BACKENDS = {
    CACHED_PATH: "native, with a word cache",
    UNCACHED_PATH: "native, with no word cache, since nothing splits the text",
}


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
            ("Template", template),
            ("Decoder", parts["decoder"]),
            ("Special", _specials(data)),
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
