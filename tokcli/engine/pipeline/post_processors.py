"""tokenizer.json's post-processors. Any chain of them comes down to one template."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tokcli.engine.pipeline.pre_tokenizers import byte_level_settings
from tokcli.engine.pipeline.spec import Json, Spec, checked_id, refuse


class Slot(NamedTuple):
    """The place in a template where the tokens of the first or the second text go."""

    sequence: int
    type_id: int


class Inserted(NamedTuple):
    """A special token that a template adds."""

    id: int
    token: str
    type_id: int


Item = Slot | Inserted
_Parts = list[list[Item]]  # processors hand on their parts unjoined, and the next one counts them


class _Processor(NamedTuple):
    """What one post-processor does to the template and to the offsets."""

    arrange: Callable[[_Parts, bool], _Parts]
    trim: bool | None = None  # if offsets are trimmed: whether a prefix space is spared


@dataclass(eq=False, repr=False)
class Template:
    """The special tokens and type ids that a chain of post-processors puts around one text or a pair."""

    processors: tuple[_Processor, ...] = ()

    @classmethod
    def read(cls, spec: Spec) -> "Template":
        template = cls(tuple(_processors(spec)))
        for add_special in (True, False):
            if sum(isinstance(item, Slot) for item in template.items(1, add_special)) != 1:
                refuse(spec.path, "the layout for a single text does not hold it exactly once")
        return template

    @property
    def trims(self) -> list[bool]:
        return [processor.trim for processor in self.processors if processor.trim is not None]

    def items(self, sequences: int, add_special: bool) -> list[Item]:
        parts: _Parts = [[Slot(index, index)] for index in range(sequences)]
        for processor in self.processors:
            parts = processor.arrange(parts, add_special)
        return [item for part in parts for item in part]

    def around(self, add_special: bool) -> tuple[list[int], list[int]]:
        """Return the ids before and after a single text."""
        items = self.items(1, add_special)
        slot = next(index for index, item in enumerate(items) if isinstance(item, Slot))
        ids = [item.id for item in items if isinstance(item, Inserted)]
        return ids[:slot], ids[slot:]


def template_of(single: list[Item], pair: list[Item]) -> Json:
    """Return the post-processor that lays texts out so."""

    def spelled(item: Item) -> Json:
        if isinstance(item, Slot):
            return {"Sequence": {"id": "AB"[item.sequence], "type_id": item.type_id}}
        return {"SpecialToken": {"id": item.token, "type_id": item.type_id}}

    inserted = (item for item in (*single, *pair) if isinstance(item, Inserted))
    specials = {item.token: {"id": item.token, "ids": [item.id], "tokens": [item.token]} for item in inserted}
    layouts = {"single": list(map(spelled, single)), "pair": list(map(spelled, pair))}
    return {"type": "TemplateProcessing", **layouts, "special_tokens": specials}


def _processors(spec: Spec) -> list[_Processor]:
    return spec.build(_BUILDERS, _TELLTALES)


def _with_type(part: list[Item], type_id: int) -> list[Item]:
    return [item._replace(type_id=type_id) for item in part]


def _marker(spec: Spec, key: str) -> Inserted:
    value = spec.get(key, list)
    if len(value) != 2 or not isinstance(value[0], str):
        refuse(spec.path_of(key), "expected a token and its id")
    return Inserted(checked_id(value[1], spec.path_of(key)), value[0], 0)


def _bert(spec: Spec) -> list[_Processor]:
    sep, cls = _marker(spec, "sep"), _marker(spec, "cls")

    def arrange(parts: _Parts, add_special: bool) -> _Parts:
        if not add_special:
            return parts
        return [[cls, *parts[0], sep], *([*part, sep._replace(type_id=1)] for part in parts[1:])]

    return [_Processor(arrange)]


def _roberta(spec: Spec) -> list[_Processor]:
    if "trim_offsets" not in spec.value or "add_prefix_space" not in spec.value:
        spec.written["type"] = "BertProcessing"  # which is what HF takes it for
        return _bert(spec)
    sep, cls = _marker(spec, "sep"), _marker(spec, "cls")
    trim, prefix_space = spec.get("trim_offsets", bool), spec.get("add_prefix_space", bool)

    def arrange(parts: _Parts, add_special: bool) -> _Parts:
        parts = [_with_type(part, 0) for part in parts]
        return [[cls, *parts[0], sep], *([sep, *part, sep] for part in parts[1:])] if add_special else parts

    return [_Processor(arrange, prefix_space if trim else None)]


def _byte_level(spec: Spec) -> list[_Processor]:
    prefix_space, trim, _ = byte_level_settings(spec)
    return [_Processor(lambda parts, add_special: parts, prefix_space if trim else None)]


def _special_tokens(spec: Spec) -> dict[str, list[Inserted]]:
    table = spec.child("special_tokens")
    specials = {}
    for name in table.value:
        entry = table.child(name)
        entry.get("id", str, name)
        ids, tokens = entry.get("ids", list), entry.get("tokens", list)
        if len(ids) != len(tokens):
            refuse(entry.path, "ids and tokens differ in number")
        pairs = zip(ids, tokens, strict=True)
        specials[name] = [Inserted(checked_id(id_, entry.path), str(token), 0) for id_, token in pairs]
    return specials


def _template_piece(spec: Spec, specials: dict[str, list[Inserted]]) -> Slot | list[Item]:
    if "Sequence" in spec.value:
        slot = spec.child("Sequence")
        return Slot("AB".index(slot.choice("id", ("A", "B"))), slot.get("type_id", int, 0))
    special = spec.child("SpecialToken")
    return _with_type(list(specials[special.choice("id", specials)]), special.get("type_id", int, 0))


def _template(spec: Spec) -> list[_Processor]:
    single, pair = spec.children("single"), spec.children("pair")
    specials = _special_tokens(spec)
    layouts = {
        1: [_template_piece(s, specials) for s in single],
        2: [_template_piece(s, specials) for s in pair],
    }

    def arrange(parts: _Parts, add_special: bool) -> _Parts:
        layout = layouts.get(len(parts))
        if not layout or any(isinstance(piece, Slot) and piece.sequence >= len(parts) for piece in layout):
            refuse(spec.path, f"the post-processor has no layout for {len(parts)} parts")
        return [
            _with_type(parts[piece.sequence], piece.type_id) if isinstance(piece, Slot) else piece
            for piece in layout
            if add_special or isinstance(piece, Slot)
        ]

    return [_Processor(arrange)]


_BUILDERS: dict[str, Callable[[Spec], list[_Processor]]] = {
    "BertProcessing": _bert,
    "ByteLevel": _byte_level,
    "RobertaProcessing": _roberta,
    "Sequence": lambda spec: [step for item in spec.children("processors") for step in _processors(item)],
    "TemplateProcessing": _template,
}
_TELLTALES = {"cls": "RobertaProcessing", "single": "TemplateProcessing", "processors": "Sequence"}
