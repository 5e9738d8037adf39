"""Conditions on a report's figures, such as `bytes_per_token>=3.5`."""

import difflib
import math
import operator
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokcli.analysis.vocabulary import SCRIPT_NAMES
from tokcli.core.errors import UsageError, flag, quote
from tokcli.engine.pipeline.pipeline import ROLES
from tokcli.engine.pipeline.spec import Json

_OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
_EXPRESSION = re.compile(rf"\s*(?:(.+?)\s*:)??\s*([\w. -]+?)\s*(?:({'|'.join(_OPERATORS)})\s*(\S+))?\s*")
# A check on one of these figures has the effect of the flag that asks for it.
_FLAGS = {
    "waste": "waste",
    "converts_to": "formats",
    "gini": "parallel",
    "worst_ratio": "parallel",
    "bigram_bits_per_byte": "bigram",
}
_GROUPS = ("chat", "faults", "lengths", "scripts", "token_lengths", "all_corpora", "waste", "converts_to")
_NEED_TEXT = ("waste.unused_tokens", "waste.rare_tokens", "all_corpora.")
_EXAMPLES = ("loss_example", "round_trip_failure", "difference", "split_example")  # Each is text or null.
_OF_TWO = ("keeps_ids", "splits_alike", "can_replace", "same_behaviour", "moved_ids", "shared_tokens", "only_in_")


class Check(NamedTuple):
    """One condition of `--check`, which compares a figure of the report with a limit."""

    expression: str
    figure: str
    operator: str
    limit: float | str
    corpus: str | None = None  # If one is named, the check is for that corpus alone.

    @classmethod
    def parse(cls, expression: str) -> "Check":
        """A figure by itself has to be true."""
        match = _EXPRESSION.fullmatch(expression)
        if not match:
            raise UsageError(
                f"{flag('--check')} {quote(expression)} is not a figure, a comparison and a value; write 'unk_rate<=0'"
            )
        return cls(expression, match[2], match[3] or "==", _value(match[4] or "true"), match[1])

    @property
    def flag(self) -> str | None:
        return _FLAGS.get(self.figure.partition(".")[0])

    def is_for(self, corpus: str | None) -> bool:
        """A corpus is named by its path or the end of that, with or without its suffix."""
        if self.corpus is None or corpus is None:
            return self.corpus is None
        path, named = (f"/{os.path.normpath(name)}".replace("//", "/") for name in (corpus, self.corpus))
        return path.endswith(named) or os.path.splitext(path)[0].endswith(named)

    def require_corpus(self, names: list[str]) -> None:
        if self.corpus is not None and not any(map(self.is_for, names)):
            remedy = f"name one such as {names[0]}" if names else f"add {flag('--corpus')}"
            raise UsageError(
                f"{flag('--check')} {quote(self.expression)}: there is no corpus {quote(self.corpus)}; {remedy}"
            )

    def holds(self, value: Any) -> bool:
        return value is not None and bool(_OPERATORS[self.operator](value, self.limit))

    def result(self, subject: str, value: Any, reasons: Json) -> Json:
        """A failure has the `reason` for its figure, if there is one, since a log of CI shows nothing else."""
        result = {"check": self.expression, "subject": subject, "value": value, "passed": self.holds(value)}
        return result if result["passed"] or self.figure not in reasons else result | {"reason": reasons[self.figure]}


def require_figures(checks: list[Check], sample: Json, has_corpora: bool) -> None:
    """`sample` is a report with every figure that this one will have, or would have with a corpus."""
    known = {
        name: (corpus is not None, value) for corpus, _, scope in _scopes(sample) for name, value in _figures(scope)
    }
    for check in checks:
        if check.figure.startswith(_OF_TWO) and not sample["comparisons"]:
            raise UsageError(f"{flag('--check')}: {check.figure} compares two tokenizers; name a second one")
        if check.figure not in known:
            close = difflib.get_close_matches(check.figure, known, n=1)
            remedy = f"did you mean {close[0]}?" if close else "--json shows them all"
            raise UsageError(f"{flag('--check')}: there is no figure {quote(check.figure)}; {remedy}")
        is_of_corpus, value = known[check.figure]
        if check.corpus is not None and not is_of_corpus:
            raise UsageError(
                f"{flag('--check')}: {check.figure} is not a figure of one corpus; leave out {quote(check.corpus)}"
            )
        if (is_of_corpus or check.figure.startswith(_NEED_TEXT)) and not has_corpora:
            raise UsageError(f"{flag('--check')}: {check.figure} is measured on text; add {flag('--corpus')}")
        if isinstance(value, str) != isinstance(check.limit, str):
            wanted = "text" if isinstance(value, str) else "a number, true or false"
            raise UsageError(f"{flag('--check')} {quote(check.expression)}: compare {check.figure} with {wanted}")
        if check.expression.strip() == check.figure and not (
            isinstance(value, bool) or check.figure.startswith("chat.")
        ):
            raise UsageError(
                f"{flag('--check')} {quote(check.expression)} has no comparison; quote it, or the shell takes > and <"
            )


def run_checks(checks: list[Check], report: Json) -> list[Json]:
    """Run each check on every tokenizer, corpus or comparison that has its figure."""
    results = []
    for corpus, subject, scope in _scopes(report):
        found = dict(_figures(scope))
        for check in checks:
            if check.figure in found and check.is_for(corpus):
                results.append(check.result(subject, found[check.figure], _reasons(scope)))
    return results


def _reasons(scope: Json) -> Json:
    verdict, difference = scope.get("verdict", ""), scope.get("difference")
    reasons = dict.fromkeys(("can_replace", "keeps_ids"), verdict.partition(": ")[2])
    reasons["same_behaviour"] = difference if scope.get("can_replace") else reasons["can_replace"]
    example, chat = scope.get("split_example"), scope.get("chat") or {}
    reasons["splits_alike"] = f"ids differ for {example}" if example else reasons["keeps_ids"]
    if chat.get("parses") is None:
        reasons |= {f"chat.{name}": "it has no chat template" for name, value in chat.items() if value is None}
    return reasons | {f"chat.{name}": why for name, why in chat.get("findings", {}).items()}


def _scopes(report: Json) -> Iterator[tuple[str | None, str, Json]]:
    """Yield each part of the report that has figures, after the name of its corpus, if it has one, and its title."""
    for tokenizer in report["tokenizers"]:
        scripts = dict.fromkeys(SCRIPT_NAMES, 0) | tokenizer.get("scripts", {})
        ids = {role: token["id"] for token in tokenizer.get("special_tokens", ()) for role in token["roles"]}
        pool: Json = {"all_corpora": next(iter(tokenizer["corpora"]), {})}  # A single corpus is its own pool.
        yield (
            None,
            tokenizer["name"],
            pool | tokenizer | {"scripts": scripts} | {f"{role}_id": ids.get(role) for role in ROLES},
        )
        for corpus in (*tokenizer["corpora"], *tokenizer.get("chats", ())):
            yield corpus["name"], f"{tokenizer['name']} on {corpus['name']}", corpus
    for comparison in report["comparisons"]:
        yield None, f"{comparison['second']} in place of {comparison['first']}", comparison


def _figures(scope: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in scope.items():
        if isinstance(value, dict) and name in _GROUPS:
            yield from _figures(value, f"{prefix}{name}.")
        elif name == "model" or (isinstance(value, int | float | None) and name not in _EXAMPLES):
            yield f"{prefix}{name}", value


def _value(text: str) -> float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return text
    return number if math.isfinite(number) else text
