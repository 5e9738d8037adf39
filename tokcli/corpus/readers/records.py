"""What all record formats share: choosing the field, and dealing with bad records."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from tokcli.corpus.batch import Batch, Repairs
from tokcli.corpus.framing import Block
from tokcli.corpus.options import DEFAULT_FIELD, ReadOptions
from tokcli.corpus.readers.text import mend
from tokcli.errors import InputError, quote
from tokcli.kernels.blocks import Documents

_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_A_RAW_BYTE = re.compile("[\ud800-\udc7f\udd00-\udfff]")


class BadRecordError(Exception):
    """The problem, without its place."""

    def __init__(self, problem: str, remedy: str = "mend the record, or use --errors skip") -> None:
        super().__init__(f"{problem}; {remedy}")


def find_name(names: Iterable[str], wanted: str) -> str | None:
    """The name itself, or else the only one that differs from it just in letter case and outer spaces."""
    close = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in close else close[0] if len(close) == 1 else None


def column_number(field: str | None) -> int | None:
    return int(field) if field and re.fullmatch("[1-9][0-9]{0,8}", field) else None


def missing_field(field: str, names: Iterable[str], remedy: str = "name one with --field") -> BadRecordError:
    return BadRecordError(f"there is no field {quote(field)}, only {quote(list(names), 200)}", remedy)


def documents_of(record: Any, options: ReadOptions) -> list[str]:
    if not options.whole_records:
        return [select(record, field) for field in options.fields]
    import json

    if options.field:  # what is beside the messages, such as the tools, stays
        record = (record if isinstance(record, dict) else {}) | {"messages": _value(record, options.field)}
    try:
        return [json.dumps(record, ensure_ascii=False, default=str)]
    except RecursionError:
        raise BadRecordError("the record is nested too deeply") from None


def select(record: Any, field: str | None) -> str:
    """A bare string is its own text."""
    if field is None and isinstance(record, str):
        return record
    value = _value(record, field or DEFAULT_FIELD)
    if not isinstance(value, str):
        problem = f"the field {quote(field or DEFAULT_FIELD)} holds {_kind(value)}, not text"
        raise BadRecordError(problem, "check --field, or use --errors skip")
    return value


def _value(record: Any, field: str) -> Any:
    """`field` is a name, a dotted path, or a number from 1 for a list."""
    value = record
    for key in [field] if isinstance(record, dict) and find_name(record, field) else field.split("."):
        if isinstance(value, dict):
            if (name := find_name(value, key)) is None:
                raise missing_field(field, value)
            value = value[name]
        elif isinstance(value, list) and (number := column_number(key)) and number <= len(value):
            value = value[number - 1]
        else:
            raise BadRecordError(f"{_kind(value)} has no field {quote(key)}", "check --field, or use --errors skip")
    return value


def _kind(value: Any) -> str:
    kinds = {type(None): "null", list: "a list", dict: "an object", str: "a string"}
    return kinds.get(type(value)) or quote(value)


class BatchBuilder:
    def __init__(self, name: str, errors: str, line_noun: str = "line", lines_before: Callable[[], int] = int) -> None:
        self._lines_before = lines_before
        self._name, self._errors, self._line_noun = name, errors, line_noun
        self._texts: list[bytes] = []
        self._lines: list[int] = []
        self.repairs: Repairs = Counter()

    def mend(self, block: Block) -> bytes:
        """The block under the error policy. `skip` leaves bad bytes in, for `add` to refuse their record."""
        if self._errors == "skip":
            return block.data
        data, repairs = mend(block, self._errors)
        self.repairs.update(repairs)
        return data

    def add(self, texts: list[str], line: int) -> None:
        """One record's documents: all of them, or none."""
        try:
            self._texts += [text.encode() for text in texts]
        except UnicodeEncodeError:
            self._texts += [self._mended(text) for text in texts]
        self._lines += [line] * len(texts)

    def reject(self, error: BadRecordError, line: int, offset: int | None) -> None:
        if self._errors != "skip":
            place = f"{self._line_noun} {self._lines_before() + line}" + ("" if offset is None else f", byte {offset}")
            raise InputError(f"{self._name}: {place}: {error}") from None
        self.repairs["skipped", "bad record"] += 1

    def finish(self, bytes_read: int) -> Batch:
        """What has been added since the last call."""
        batch = Batch(Documents.of(self._texts), self._name, self._lines, bytes_read, self.repairs, self._line_noun)
        self._texts, self._lines, self.repairs = [], [], Counter()
        return batch

    def _mended(self, text: str) -> bytes:
        if self._errors == "replace":
            text, count = _SURROGATE.subn("\ufffd", text)
            self.repairs["replaced", "lone surrogate"] += count
        elif found := (_NOT_A_RAW_BYTE if self._errors == "bytes" else _SURROGATE).search(text):
            problem = f"the lone surrogate {quote(found[0])} is not text in any --encoding"
            raise BadRecordError(problem, "use --errors replace or skip")
        return text.encode(errors="surrogateescape")
