"""Binary ids, and lines of ids, of tokens or of JSON, to rows of ids."""

import re
from collections.abc import Callable

import orjson

from tokcli.dataset.token_text import escape
from tokcli.errors import InputError, quote
from tokcli.kernels.rows import Rows, from_binary, parse_ids
from tokcli.pipeline.pipeline import Pipeline
from tokcli.text.byte_alphabet import to_text

# It takes lines that each end with LF, and gives a row for each.
Parse = Callable[[bytes], Rows]


class BadLineError(InputError):
    """A line of a block cannot be read as a row of ids."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


class NotAnIdError(Exception):
    """A binary file holds a number that cannot be an id."""

    def __init__(self, index: int, value: int) -> None:
        self.index, self.value = index, value


def read_integers(data: bytes, dtype: str) -> bytes:
    """Integers of any of NumPy's types, as ids."""
    if dtype in ("<u2", "<u4"):
        return from_binary(data, int(dtype[2]))
    import numpy as np

    values = np.frombuffer(data, dtype)
    ids = values.astype(np.uint32)
    for index in np.flatnonzero(ids != values)[:1].tolist():
        raise NotAnIdError(index, int(values[index]))
    return ids.tobytes()


def new_parser(format_: str, pipeline: Pipeline) -> Parse:
    if format_ == "tokens":
        ids = {escape(token).encode(): id_ for id_, token in sorted(pipeline.tokens.items())}
        return lambda data: _parse_tokens(data, ids)
    return _parse_records if format_ == "jsonl" else _parse_ids


def _lines(data: bytes) -> list[bytes]:
    return data.split(b"\n")[:-1]


def _parse_ids(data: bytes) -> Rows:
    if rows := parse_ids(data):
        return rows
    index, line = next((index, line) for index, line in enumerate(_lines(data)) if not parse_ids(line + b"\n"))
    words = (word for word in re.findall(rb"[^ ,\t\r]+", line) if not parse_ids(word + b"\n"))
    problem = f"{quote(to_text(next(words, line)))} is not an id"
    raise BadLineError(index, f"{problem}; if these are not lines of ids, give --format tokens, jsonl or bin")


def _parse_tokens(data: bytes, ids: dict[bytes, int]) -> Rows:
    rows: list[list[int]] = []
    try:
        for line in _lines(data):
            rows.append([ids[token] for token in line.split()])
    except KeyError as error:
        problem = f"the token {quote(to_text(error.args[0]))} is not in the vocabulary"
        raise BadLineError(len(rows), f"{problem}; decode with the tokenizer that made it") from None
    return Rows.of(rows)


def _parse_records(data: bytes) -> Rows:
    rows: list[list[int]] = []
    for index, line in enumerate(_lines(data)):
        try:
            row = orjson.loads(line)["input_ids"]
            if type(row) is not list or not all(type(id_) is int and 0 <= id_ < 1 << 32 for id_ in row):
                raise TypeError
        except (ValueError, KeyError, TypeError):
            problem = f'{quote(to_text(line))} is not a record with a list of "input_ids"'
            raise BadLineError(index, f"{problem}; mend it, or choose another --format") from None
        rows.append(row)
    return Rows.of(rows)
