"""The template that makes one document of several fields, such as '{question}\\n{answer}'."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tokcli.errors import UsageError, quote

_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]|[^{}]+")


class FieldTemplate(NamedTuple):
    """A parsed `--template`, which fills a record's fields into one document."""

    fields: tuple[str, ...]
    pattern: str  # for str.format, with a bare {} for each field

    def filled(self, values: Sequence[str]) -> str:
        return self.pattern.format(*values)


@lru_cache(maxsize=16)
def parse_template(text: str) -> FieldTemplate:
    """All that stands between braces is a field's name, so that a dot or a colon has no meaning of Python's."""
    parts = list(_PART.finditer(text))
    if any(part[0] in "{}" for part in parts):
        raise UsageError(f"--template {quote(text)} has a brace that names no field; double it to have it as text")
    fields = tuple(part[1] for part in parts if part[1])
    if not fields:
        raise UsageError(f"--template {quote(text)} names no field; put each in braces, as in '{{title}}: {{text}}'")
    return FieldTemplate(fields, "".join("{}" if part[1] else part[0] for part in parts))
