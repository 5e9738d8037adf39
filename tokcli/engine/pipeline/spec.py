"""Checked access to a JSON object from a tokenizer file, with errors that give the JSON path."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn, TypeVar

from tokcli.core.errors import TokenizerError, quote
from tokcli.engine.text.pattern import Pattern
from tokcli.engine.text.pattern_syntax import MAX_LENGTH

Json = dict[str, Any]
T = TypeVar("T")

MAX_ID = (1 << 24) - 1
MAX_NESTING = 50

_REQUIRED: Any = object()
_KINDS = {
    str: "a string",
    bool: "true or false",
    int: "a whole number from 0 up",
    float: "a number",
    list: "a list",
    dict: "an object",
}


def refuse(path: str, problem: str, remedy: str = "mend the file or download it again") -> NoReturn:
    raise TokenizerError(f"{path}: {problem}; {remedy}")


def checked_id(value: object, path: str) -> int:
    if type(value) is not int or not 0 <= value <= MAX_ID:
        refuse(path, f"{quote(value)} is not an id from 0 to {MAX_ID:,}")
    return value


class Spec:
    """What is read is noted in `written`, defaults included, which is thus the form to save."""

    def __init__(self, value: object, path: str) -> None:
        if not isinstance(value, dict):
            refuse(path or "the top level", f"expected an object, found {quote(value)}")
        if path.count(".") > MAX_NESTING:
            refuse(path[:40], f"components are nested more than {MAX_NESTING} deep")
        self.value: Json = value
        self.path = path
        self.written: Json = {}

    def path_of(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def get(self, key: str, kind: type[T], default: T = _REQUIRED) -> T:
        value = self.optional(key, kind)
        if value is None and default is _REQUIRED:
            refuse(self.path_of(key), f"missing, where {_KINDS[kind]} is needed")
        self.written[key] = result = default if value is None else value
        return result

    def optional(self, key: str, kind: type[T]) -> T | None:
        value: Any = self.value.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        is_negative = kind is int and isinstance(value, int) and value < 0
        if value is not None and (type(value) is not kind or is_negative):
            refuse(self.path_of(key), f"expected {_KINDS[kind]}, found {quote(value)}")
        self.written[key] = value
        result: T | None = value
        return result

    def choice(self, key: str, choices: Collection[str], default: str = _REQUIRED) -> str:
        value = self.get(key, str, default)
        if value not in choices:
            refuse(self.path_of(key), f"unknown value {quote(value)}", f"tokcli knows {', '.join(choices)}")
        return value

    def char(self, key: str, default: str = _REQUIRED) -> str:
        value = self.get(key, str, default)
        if len(value) != 1:
            refuse(self.path_of(key), f"expected one character, found {quote(value)}")
        return value

    def child(self, key: str) -> "Spec":
        child = Spec(self.get(key, dict), self.path_of(key))
        self.written[key] = child.written
        return child

    def children(self, key: str, default: list[Any] = _REQUIRED) -> list["Spec"]:
        items = enumerate(self.get(key, list, default))
        children = [Spec(item, f"{self.path_of(key)}[{index}]") for index, item in items]
        self.written[key] = [child.written for child in children]
        return children

    def pattern(self) -> tuple[Pattern, str | None]:
        """Return the `pattern` field, and its text if it is a literal."""
        pattern = self.child("pattern")
        if "String" in pattern.value:
            literal = pattern.get("String", str)
            if len(literal) > MAX_LENGTH:
                refuse(pattern.path, f"the pattern is over the limit of {MAX_LENGTH:,} characters")
            return Pattern.literal(literal), literal
        source = pattern.get("Regex", str)
        try:
            return Pattern.parse(source), None
        except TokenizerError as error:
            raise TokenizerError(f"{pattern.path}: {error}") from None

    def kind(self, kinds: Collection[str], telltales: Mapping[str, str]) -> str:
        """Return the component's type. Old files leave it out, and then a telltale key shows it."""
        implied = next((kind for key, kind in telltales.items() if key in self.value), _REQUIRED)
        return self.choice("type", kinds, implied)

    def build(self, builders: Mapping[str, Callable[["Spec"], T]], telltales: Mapping[str, str]) -> T:
        return builders[self.kind(builders, telltales)](self)
