"""A line of ids for each row, with spaces between them. A list such as `[1, 2, 3]` is read too."""

import re

from tokcli.core.errors import flag, quote
from tokcli.dataset.formats.base import BadLineError, LineFormat, Parse
from tokcli.engine.kernels.rows import Rows, parse_ids
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.text.byte_alphabet import to_text


class Ids(LineFormat):
    """This is the format where nothing names another."""

    content = "lines of ids"
    is_for_training = False

    def parser(self, pipeline: Pipeline | None) -> Parse:
        return _parse


def _parse(data: bytes) -> Rows:
    if rows := parse_ids(data):
        return rows
    index, line = next((index, line) for index, line in enumerate(data.split(b"\n")) if not parse_ids(line + b"\n"))
    words = (word for word in re.findall(rb"[^ ,\t\r]+", line) if not parse_ids(word + b"\n"))
    problem = f"{quote(to_text(next(words, line)))} is not an id"
    raise BadLineError(
        index, f"{problem}; if these are not lines of ids, give {flag('--input-format', 'tokens')}, jsonl or bin"
    )


FORMAT = Ids()
