"""Conditions on a report's figures, such as `bytes_per_token>=3.5`."""

import difflib
import math
import operator
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokcli.analysis.vocabulary import SCRIPT_NAMES
from tokcli.errors import UsageError, quote
from tokcli.pipeline.spec import Json

_OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
_EXPRESSION = re.compile(rf"\s*([\w. ]+?)\s*(?:({'|'.join(_OPERATORS)})\s*(\S+))?\s*")


class Check(NamedTuple):
    expression: str
    figure: str
    operator: str
    limit: float | str

    @classmethod
    def parse(cls, expression: str) -> "Check":
        """A figure by itself has to be true."""
        match = _EXPRESSION.fullmatch(expression)
        if not match:
            raise UsageError(
                f"--check {quote(expression)} is not a figure, a comparison and a value; write 'unk_rate<=0'"
            )
        return cls(expression, match[1], match[2] or "==", _value(match[3] or "true"))

    def holds(self, value: Any) -> bool:
        return value is not None and bool(_OPERATORS[self.operator](value, self.limit))


def require_figures(checks: list[Check], sample: Json, has_corpora: bool) -> None:
    """`sample` is a report with every figure that this one will have, or would have with a corpus."""
    known = {
        name: (is_of_corpus, value) for is_of_corpus, _, scope in _scopes(sample) for name, value in _figures(scope)
    }
    for check in checks:
        if check.figure not in known:
            close = difflib.get_close_matches(check.figure, known, n=1)
            remedy = f"did you mean {close[0]}?" if close else "--json shows them all; comparing takes two tokenizers"
            raise UsageError(f"--check: there is no figure {quote(check.figure)}; {remedy}")
        is_of_corpus, value = known[check.figure]
        if is_of_corpus and not has_corpora:
            raise UsageError(f"--check: {check.figure} is measured on text; add --corpus")
        if isinstance(value, str) != isinstance(check.limit, str):
            wanted = "text" if isinstance(value, str) else "a number, true or false"
            raise UsageError(f"--check {quote(check.expression)}: compare {check.figure} with {wanted}")
        if check.expression.strip() == check.figure and not isinstance(value, bool):
            raise UsageError(
                f"--check {quote(check.expression)} has no comparison; quote it, or the shell takes > and <"
            )


def run_checks(checks: list[Check], report: Json) -> list[Json]:
    """Each on every tokenizer, corpus or comparison that has its figure."""
    results = []
    for _, subject, scope in _scopes(report):
        found = dict(_figures(scope))
        for check in checks:
            if check.figure in found:
                value = found[check.figure]
                results.append(
                    {"check": check.expression, "subject": subject, "value": value, "passed": check.holds(value)}
                )
    return results


def _scopes(report: Json) -> Iterator[tuple[bool, str, Json]]:
    for tokenizer in report["tokenizers"]:
        yield (
            False,
            tokenizer["name"],
            tokenizer | {"scripts": dict.fromkeys(SCRIPT_NAMES, 0) | tokenizer.get("scripts", {})},
        )
        for corpus in (*tokenizer["corpora"], *tokenizer.get("chats", ())):
            yield True, f"{tokenizer['name']} on {corpus['name']}", corpus
    for comparison in report["comparisons"]:
        yield False, f"{comparison['second']} in place of {comparison['first']}", comparison


def _figures(scope: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in scope.items():
        if isinstance(value, dict) and name in ("faults", "lengths", "scripts", "token_lengths", "all_corpora"):
            yield from _figures(value, f"{prefix}{name}.")
        elif name == "model" or (
            isinstance(value, int | float | None) and name not in ("loss_example", "round_trip_failure")
        ):
            yield f"{prefix}{name}", value


def _value(text: str) -> float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return text
    return number if math.isfinite(number) else text
