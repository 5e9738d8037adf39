"""The layout of the figures that have to be asked for: waste, fairness, bigram bits and conversions."""

from collections.abc import Iterator

from tokcli.analysis.quality import RARE_USES
from tokcli.analysis.report.blocks import Cell, Facts, Heading, Note, Section, Table
from tokcli.analysis.report.names import corpus_names
from tokcli.pipeline.spec import Json
from tokcli.text.readable import readable

_WASTE = {"unused": "Never used", "rare": f"Used under {RARE_USES} times", "partial": "Parts of characters"}
_EXAMPLES, _LONGEST_EXAMPLE = 6, 24
_BIGRAM_NOTE = (
    "Lower is better. A large gap marks a poor tokenizer, and a small one does not say which makes the better model. "
    "Compare only on the same text, and not with a tokenizer that loses some of it."
)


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
                _decimal(data["gini"], 3),
                _decimal(data["worst_ratio"], 2),
                corpora[data["worst"]],
                corpora[data["best"]],
            )
            for name, data in tokenizers.items()
        ]
        yield Heading("Fairness over the parallel corpora")
        yield Table(("", "Gini", "worst ratio", "most tokens", "fewest"), rows)
    if corpora and "bigram_bits_per_byte" in first["corpora"][0]:
        columns = (
            [_decimal(one["bigram_bits_per_byte"], 3) for one in data["corpora"]] for data in tokenizers.values()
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
                [(label, _examples(data["waste"][kind])) for kind, label in _WASTE.items() if kind in data["waste"]]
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


def _decimal(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _examples(tokens: list[Json]) -> str:
    """The examples are spread over the list, which begins with the longest."""
    texts = (token["text"] for token in tokens[:: -(-len(tokens) // _EXAMPLES) or 1])
    shown = "  ".join(f"'{text[:_LONGEST_EXAMPLE]}{'…' * (len(text) > _LONGEST_EXAMPLE)}'" for text in texts)
    return f"{len(tokens):,}, such as {shown}" if tokens else "none"
