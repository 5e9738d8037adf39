"""What all record formats share: choosing the field, and dealing with bad records."""

import json
import re
from collections.abc import Iterable
from typing import Any

import orjson

from tokcli.core.errors import InputError, flag, quote
from tokcli.corpus.blocks import Origin, ParsedBlock, RawBlock
from tokcli.corpus.losses import Location, Loss, Losses, quoted_name
from tokcli.corpus.options import BOTH_SIDES, DEFAULT_FIELD, LEADING_FIELDS, SIDES, ReadOptions, parse_template
from tokcli.corpus.readers.text import mend
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.text.byte_alphabet import to_text

_SURROGATE = "[\ud800-\udfff]"
_NOT_A_RAW_BYTE = "[\ud800-\udc7f\udd00-\udfff]"
_ABSENT = object()


class BadRecordError(Exception):
    """The problem, without its place."""

    def __init__(self, problem: str, remedy: str = f"mend the record, or use {flag('--errors', 'skip')}") -> None:
        super().__init__(f"{problem}; {remedy}")
        self.problem = problem


def find_name(names: Iterable[str], wanted: str) -> str | None:
    """Return the name itself, or else the only one that differs from it just in letter case and outer spaces."""
    close = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in close else close[0] if len(close) == 1 else None


def column_number(field: str | None) -> int | None:
    return int(field) if field and re.fullmatch("[1-9][0-9]{0,8}", field) else None


def missing_field(field: str, names: Iterable[str], remedy: str = f"name one with {flag('--field')}") -> BadRecordError:
    names = list(names)
    if any(name in LEADING_FIELDS for name in names):
        remedy = f"add {flag('--chat', True)} to encode or inspect conversations, or {remedy}"
    return BadRecordError(f"there is no field {quote(field)}, only {quote(names, 200)}", remedy)


def documents_of(record: Any, options: ReadOptions) -> list[str]:
    if not options.whole_records:
        return [_select(record, field) for field in options.fields]
    if options.field:
        record = _narrowed(record, options.field)
    try:
        return [json.dumps(record, ensure_ascii=False, default=str)]
    except RecursionError:
        raise BadRecordError("the record is nested too deeply") from None


def _narrowed(record: Any, field: str) -> dict[str, Any]:
    """Leave a record only the conversation that `field` names. What is beside it, such as its prompt, stays."""
    if field == BOTH_SIDES:
        named = {side: _value(record, side) for side in SIDES}
    else:
        named = {"chosen" if field in SIDES else "messages": _value(record, field)}
    others = record if isinstance(record, dict) else {}
    is_copy = others.get("messages") == others.get("chosen")  # as in UltraFeedback
    left_out = {*SIDES, "completion", "output", "response", *["messages"] * is_copy}
    return {name: value for name, value in others.items() if name not in left_out} | named


def _select(record: Any, field: str | None) -> str:
    """A bare string is its own text."""
    if field is None and isinstance(record, str):
        return record
    value = _value(record, field or DEFAULT_FIELD)
    if not isinstance(value, str):
        problem = f"the field {quote(field or DEFAULT_FIELD)} holds {_kind(value)}, not text"
        raise BadRecordError(problem, f"check {flag('--field')}, or use {flag('--errors', 'skip')}")
    return value


def _value(record: Any, field: str, named: str = flag("--field")) -> Any:
    """`field` is a name, a dotted path, or a number from 1 for a list."""
    if isinstance(record, dict) and field in record:
        return record[field]
    value = record
    keys = field.split(".")
    if isinstance(record, dict) and len(keys) > 1:  # a name may hold dots itself
        count = next((n for n in range(len(keys), 1, -1) if find_name(record, ".".join(keys[:n]))), 1)
        keys[:count] = [".".join(keys[:count])]
    for key in keys:
        if isinstance(value, dict):
            if (name := find_name(value, key)) is None:
                # A source tree has JSON files that are no records.
                as_text = f", or read JSON as it stands with {flag('--input-format', 'text')}" * (
                    field == DEFAULT_FIELD
                )
                raise missing_field(field, value, f"name one with {named}{as_text}")
            value = value[name]
        elif isinstance(value, list) and (number := column_number(key)) and number <= len(value):
            value = value[number - 1]
        else:
            raise BadRecordError(
                f"{_kind(value)} has no field {quote(key)}", f"check {named}, or use {flag('--errors', 'skip')}"
            )
    return value


def _value_if_any(record: Any, field: str) -> Any:
    try:
        return _value(record, field)
    except BadRecordError:
        return _ABSENT


def _as_text(value: Any, field: str) -> str:
    """Only a value that has one obvious spelling may stand in a template."""
    if value is None or isinstance(value, list | dict):
        problem = f"the field {quote(field)} holds {_kind(value)}, not text or a number"
        raise BadRecordError(problem, f"check {flag('--template')}, or use {flag('--errors', 'skip')}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _kind(value: Any) -> str:
    kinds = {type(None): "null", list: "a list", dict: "an object", str: "a string"}
    return kinds.get(type(value)) or quote(value)


def _spelled(value: Any) -> str:
    """Spell a value from Parquet that JSON has no type for."""
    return to_text(value) if isinstance(value, bytes) else str(value)


class RecordCollector:
    """Gathers the documents of one block's records, under an error policy."""

    def __init__(self, block: RawBlock, errors: str, noun: str = "line") -> None:
        self._block, self._errors, self._noun = block, errors, noun
        self._texts: list[bytes] = []
        self._lines: list[int] = []
        self._kept: list[tuple[bytes, ...]] = []
        self.losses = Losses()

    def mend(self, block: RawBlock) -> bytes:
        """Apply the policy to these bytes. `skip` leaves bad bytes in, for `add` to refuse their record."""
        if self._errors == "skip":
            return block.data
        data, losses = mend(block, self._errors, self._noun)
        self.losses.update(losses)
        return data

    def add(self, texts: list[str], line: int) -> None:
        """Add one record's documents: all of them, or none."""
        try:
            self._texts += [text.encode() for text in texts]
        except UnicodeEncodeError:
            self._texts += [self._mended(text, line) for text in texts]
        self._lines += [line] * len(texts)

    def add_encoded(self, text: bytes, line: int) -> None:
        self._texts.append(text)
        self._lines.append(line)

    def add_record(self, record: Any, options: ReadOptions, line: int) -> None:
        if not (options.template or options.keep):
            self.add(documents_of(record, options), line)
            return
        paths = options.other_paths or options.other_fields
        count = len(paths) - len(options.keep)
        others = [_value(record, path, flag("--template")) for path in paths[:count]]
        others += [_value_if_any(record, path) for path in paths[count:]]
        if options.template:
            texts = ["", *(_select(record, field) for field in options.fields[1:])]
        else:
            texts = documents_of(record, options)
        self.add_with(texts, others, options, line)

    def add_with(self, texts: list[str], others: list[Any], options: ReadOptions, line: int) -> None:
        """`others` are the values of `options.other_fields`. A template's document takes the place of the first."""
        if options.template:
            template = parse_template(options.template)
            texts[0] = template.filled(list(map(_as_text, others, template.fields)))
            others = others[len(template.fields) :]
        kept = tuple(self._json(value, line) for value in others)
        self.add(texts, line)
        self._kept += [kept] * len(texts)
        for field, value in zip(options.keep, others, strict=True):
            if value is _ABSENT:
                message = f"There is no field {quoted_name(field)} to keep in {{}}"
                self.note(Loss(message, "record", "it is null in their rows", is_figure=True), 1, line)

    def note(self, loss: Loss, count: int, line: int) -> None:
        self.losses.add(loss, count, self._locate(line))

    def reject(self, error: BadRecordError, line: int, offset: int | None) -> None:
        if self._errors != "skip":
            byte = "" if offset is None else f", byte {offset}"
            raise InputError(f"{self._locate(line)}{byte}: {error}") from None
        self.note(Loss("skipped {}", "bad record"), 1, line)

    def finish(self) -> ParsedBlock:
        block = self._block
        origin = Origin(block.name, self._lines, block.input, 0, self._noun, block.lines_before, self._kept)
        return ParsedBlock(Documents.of(self._texts), (origin,), len(block.data), self.losses)

    def _locate(self, line: int) -> Location:
        return Location(self._block.name, line, self._noun, self._block.lines_before)

    def _json(self, value: Any, line: int) -> bytes:
        try:
            return orjson.dumps(None if value is _ABSENT else value, default=_spelled)
        except orjson.JSONEncodeError:  # orjson refuses lone surrogates, deep nesting and numbers over 64 bits
            try:
                return self._mended(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str), line)
            except RecursionError:
                raise BadRecordError("the record is nested too deeply") from None

    def _mended(self, text: str, line: int) -> bytes:
        if self._errors == "replace":
            text, count = re.subn(_SURROGATE, "\ufffd", text)
            self.note(Loss("replaced {}", "lone surrogate"), count, line)
        elif found := re.search(_NOT_A_RAW_BYTE if self._errors == "bytes" else _SURROGATE, text):
            problem = f"the lone surrogate {quote(found[0])} is not text in any {flag('--encoding')}"
            raise BadRecordError(problem, f"use {flag('--errors', 'replace')} or skip")
        return text.encode(errors="surrogateescape")
