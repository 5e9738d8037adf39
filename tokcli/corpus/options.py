"""How input is to be read."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict

from tokcli.core.errors import UsageError, flag, quote, require_choice
from tokcli.corpus.formats import COLUMNAR_SUFFIXES, FORMAT_OF_SUFFIX, INPUT_FORMATS, InputFormat

_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]|[^{}]+")

UNITS = ("line", "paragraph", "file")
ERROR_POLICIES = ("strict", "replace", "skip", "bytes")
DEFAULT_FIELD = "text"
MESSAGE_FIELDS = ("messages", "conversations", "conversation")
SIDES = ("chosen", "rejected")
BOTH_SIDES = ",".join(SIDES)  # As a field, it takes the preference pair of a record that has messages too.
# A record that is a conversation has one of these, and may have any of the others.
LEADING_FIELDS = (*MESSAGE_FIELDS, "instruction", "prompt", "chosen", "question", "problem", "query", "input")
BESIDE_QUESTION = ("choices", "options", "passage", "article", "story", "paragraph", "body", "table")
CONVERSATION_FIELDS = (
    *LEADING_FIELDS,
    *("context", "output", "response", "history", "completion", "rejected", "label"),
    *("solution", "answer", *BESIDE_QUESTION),
    *("kto_tag", "reasoning", "reasoning_content", "thinking", "system_prompt"),
    *("system", "tools", "functions", "documents", "chat_template_kwargs"),
)
BLOCK_SIZE = 1 << 19

_NEWER_OPTIONS = ("delimiter", "template", "keep", "other_paths", "gitignore", "records_as_text")


class _FieldTemplate(NamedTuple):
    """A parsed `--template`, which fills a record's fields into one document."""

    fields: tuple[str, ...]
    pattern: str  # for str.format, with a bare {} for each field

    def filled(self, values: Sequence[str]) -> str:
        return self.pattern.format(*values)


@lru_cache(maxsize=16)
def parse_template(text: str) -> _FieldTemplate:
    """All that stands between braces is a field's name, so that a dot or a colon has no meaning of Python's."""
    parts = list(_PART.finditer(text))
    if any(part[0] in "{}" for part in parts):
        raise UsageError(
            f"{flag('--template')} {quote(text)} has a brace that names no field; double it to have it as text"
        )
    fields = tuple(part[1] for part in parts if part[1])
    if not fields:
        raise UsageError(
            f"{flag('--template')} {quote(text)} names no field; put each in braces, as in '{{title}}: {{text}}'"
        )
    return _FieldTemplate(fields, "".join("{}" if part[1] else part[0] for part in parts))


@dataclass(frozen=True, eq=False, repr=False)
class ReadOptions:
    """The input flags, checked."""

    input_format: str | None = None  # None leaves it to each file's suffix
    unit: str = "line"
    separator: str | None = None  # in place of a unit
    field: str | None = None
    header: bool | None = None  # whether a table has one, where its field is a column number
    encoding: str | None = None  # None is UTF-8, or what a BOM says
    errors: str = "strict"
    block_size: int = BLOCK_SIZE
    target_field: str | None = None  # each record then gives two documents: its field, and this one
    whole_records: bool = False  # each record's document is its JSON, or that of its field if one is named
    delimiter: str | None = None  # of a table; None leaves it to the first lines
    template: str | None = None  # in place of a field, it makes the document of several
    keep: tuple[str, ...] = ()  # the fields whose values go with each document
    other_paths: tuple[str, ...] = ()  # where a reader has put `other_fields` in its records, if under other names
    gitignore: bool = False
    records_as_text: bool = False  # a suffix such as .json says nothing, as in a source tree
    for_training: bool = False  # Something will learn from the text, so a test split or a doubled file is a stop.

    @classmethod
    def chosen(cls, *, unit: str | None, default_unit: str = "line", **options: Any) -> "ReadOptions":
        if unit and options.get("separator") is not None:
            raise UsageError(f"{flag('--unit')} and {flag('--separator')} both say what a document is; give one")
        if options.get("template") is not None and options.get("field") is not None:
            raise UsageError(f"{flag('--field')} and {flag('--template')} both say what a document is; give one")
        return cls(unit=unit or default_unit, **options)

    def __post_init__(self) -> None:
        if self.input_format is not None:
            require_choice("input format", self.input_format, tuple(INPUT_FORMATS))
        require_choice("unit", self.unit, UNITS)
        require_choice("error policy", self.errors, ERROR_POLICIES)
        if "" in (self.separator, self.field, self.target_field):
            raise UsageError(f"{flag('--separator')} and {flag('--field')} cannot be empty; give some text")
        if self.template is not None and not isinstance(self.template, str):
            raise UsageError(f"{flag('--template')} cannot be {quote(self.template)}; give a string")
        if "" in self.other_fields:
            raise UsageError(f"{flag('--keep')} cannot be empty; name a field")
        if self.delimiter is not None and not re.fullmatch(r"[!#-~\t]", self.delimiter):
            raise UsageError(
                f"{flag('--delimiter')} cannot be {quote(self.delimiter)}; give one ASCII character, such as ';'"
            )
        if self.encoding is None:
            return
        try:
            "".encode(self.encoding)  # unlike a look-up, this refuses codecs that are not for text
        except (LookupError, ValueError):
            raise UsageError(f"unknown encoding {quote(self.encoding)}; give one such as utf-8 or cp1252") from None
        if self.errors == "bytes" and codecs.lookup(self.encoding).name != "utf-8":
            raise UsageError(
                f"{flag('--errors', 'bytes')} passes bytes through as they are; leave out {flag('--encoding')}"
            )

    def in_blocks_of(self, size: int) -> "ReadOptions":
        return replace(self, block_size=size)

    def format_of(self, suffix: str) -> InputFormat:
        if self.input_format:
            return INPUT_FORMATS[self.input_format]
        known = COLUMNAR_SUFFIXES if self.records_as_text else FORMAT_OF_SUFFIX
        return known.get(suffix) or INPUT_FORMATS["jsonl" if self.whole_records else "text"]

    def holds_records(self, suffix: str) -> bool:
        return self.format_of(suffix).holds_records

    def refuse_fields(self, name: str) -> None:
        """Stop if more than a document is wanted of this file of plain text."""
        if self.target_field:
            raise UsageError(f"a pair of fields needs records, and {name} is plain text; give its input format")
        if self.other_fields:
            problem = f"{flag('--keep' if self.keep else '--template')} needs records, and {name} is read as plain text"
            raise UsageError(f"{problem}; add {flag('--input-format', 'jsonl')}, csv or tsv")

    def described(self) -> dict[str, Any]:
        """Return the options as manifests and batch positions store them. One that is newer appears only if set."""
        values = {name: value for name, value in asdict(self).items() if name not in _NEWER_OPTIONS or value}
        del values["for_training"]  # It changes no document.
        return values

    @property
    def takes_binary(self) -> bool:
        """This says whether a file with NULs in it is expected."""
        is_wide = bool(self.encoding) and b"\0" in "a".encode(self.encoding or "")
        return is_wide or self.is_raw or self.format_of("").is_columnar

    @property
    def is_raw(self) -> bool:
        return self.format_of("").is_raw

    @property
    def fields(self) -> tuple[str | None, ...]:
        """This is the field of each document that a record gives. A template is known by the first that it names."""
        first = self.field if self.template is None else self.other_fields[0]
        if self.whole_records and first == BOTH_SIDES:
            return SIDES[:1]
        return (first,) if self.target_field is None else (first, self.target_field)

    @property
    def other_fields(self) -> tuple[str, ...]:
        """This is the fields that the template names, and then those that are kept."""
        return self.keep if self.template is None else parse_template(self.template).fields + self.keep

    @property
    def is_one_field(self) -> bool:
        """This says whether all that is wanted of a record is one string, which the kernels can find."""
        return not (self.whole_records or self.target_field or self.template or self.keep)

    @property
    def reads_whole_files(self) -> bool:
        return self.unit == "file" and self.separator is None


class ReadingOptions(TypedDict, total=False):
    """The command line's input flags, as keyword arguments."""

    input_format: str
    unit: str
    separator: str
    field: str | int
    template: str
    header: bool
    delimiter: str
    encoding: str
    errors: str


def read_options(options: ReadingOptions) -> ReadOptions:
    """Check the keywords of the Trainer or of batches, both of which read text to learn from it."""
    for name in options.keys() - ReadingOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    settings: dict[str, Any] = {"unit": None, "for_training": True, **options}
    if isinstance(settings.get("field"), int):
        settings["field"] = str(settings["field"])
    return ReadOptions.chosen(**settings)
