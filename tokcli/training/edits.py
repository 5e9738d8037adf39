"""Changes to a tokenizer that need no corpus: added tokens, placeholders, and new ids for its tokens.

Placeholders keep ids free, so that a model can be given more special tokens without growing its embeddings.
"""

import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

from tokcli.core.errors import UsageError, flag, quote, require_range, warn
from tokcli.engine.models.base import Model
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.pipeline.added_tokens import AddedToken, with_ids
from tokcli.engine.pipeline.definition import LISTED_TOKENS, Definition
from tokcli.engine.pipeline.pipeline import ROLES, Pipeline
from tokcli.engine.pipeline.post_processors import Inserted, Item, Slot, template_of
from tokcli.engine.pipeline.spec import MAX_ID, Json
from tokcli.engine.text.byte_alphabet import unspell

# These are our own, and those of Llama 3, GPT-OSS, Gemma, BERT and Mistral. T5's <extra_id_N> are in use.
_PLACEHOLDER = re.compile(
    r"<\|(reserved|unused|reserved_special_token)_\d+_*\|>|[<\[]unused\d+[>\]]|<SPECIAL_\d+>|\[control_\d+\]"
)

_MAX_MULTIPLE = 1 << 16


@dataclass(frozen=True)
class Edits:
    """The tokens, roles and template that are to be added to a tokenizer or changed in it."""

    tokens: Sequence[str] = ()
    special_tokens: Sequence[str] = ()
    roles: dict[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    multiple: int | None = None
    bos: bool = False
    eos: bool = False
    claims: Sequence[str] = ()

    def apply(self, base: Pipeline) -> Pipeline:
        """New ids go to the tokens, then the special tokens, then the roles' tokens, then the padding."""
        if not any(vars(self).values()) and self.multiple is None:
            return base
        require_range(flag("--pad-to-multiple-of"), self.multiple, 1, _MAX_MULTIPLE)
        if base.base and (self.multiple or any(vars(replace(self, chat_template=None)).values())):
            raise UsageError(
                "Marian's files have no place for more tokens or another post-processor; leave out the edits"
            )
        if self.tokens or self.special_tokens or self.claims:
            base = base.as_in_hf  # SentencePiece would not find them.
        for name in self.claims:
            self._check_text(base, name)
            base = _claimed(base, name)
        added, size = dict(base.added), base.vocab_size
        new_roles = [token for token in self.roles.values() if base.token_to_id(token) not in added]
        wanted = dict.fromkeys(self.tokens, False) | dict.fromkeys((*self.special_tokens, *new_roles), True)
        for text, is_special in wanted.items():
            id_ = self._checked_id(base, text)
            id_, size = (size, size + 1) if id_ is None else (id_, size)
            # As after transformers' add_tokens, an ordinary token is found in the normalized text.
            token = added.get(id_, AddedToken(text, normalized=not is_special, special=is_special))
            added[id_] = token._replace(special=token.special or is_special)
        for id_ in range(size, size + -size % (self.multiple or 1)):
            names = (f"<|unused_{id_}{'_' * more}|>" for more in count())
            added[id_] = AddedToken(
                next(name for name in names if name not in wanted and base.token_to_id(name) is None)
            )
        require_range("the largest id", max(added, default=0), 0, MAX_ID)
        definition = base.definition
        new_specials = (text for text in self.special_tokens if text not in self.roles.values())
        settings = definition.with_listed(new_specials) | (
            {"chat_template": self.chat_template} if self.chat_template else {}
        )
        edited = Pipeline(
            replace(
                definition,
                model=with_ids(definition.model, added),
                added_tokens=tuple(token for _, token in sorted(added.items())),
                roles=definition.roles | self.roles,
                settings=settings,
            )
        )
        roles = [role for role, is_wanted in (("bos", self.bos), ("eos", self.eos)) if is_wanted]
        return _with_template(edited, {role: base.role_id(role) for role in roles})

    def _check_text(self, base: Pipeline, text: str) -> None:
        if not text or any("\ud800" <= char <= "\udfff" for char in text):
            raise UsageError(f"{quote(text)} cannot be a token; give text that is not empty")
        if base.token_to_id(text) is None and base.is_byte_level and unspell(text) != text.encode():
            warn(f"HF will find {quote(text)}, but decodes it wrongly in a byte-level vocabulary; tokcli does not")

    def _checked_id(self, base: Pipeline, text: str) -> int | None:
        self._check_text(base, text)
        id_ = base.token_to_id(text)
        if id_ is None or id_ in base.added:
            return id_
        if base.token_bytes([id_])[id_].strip() != text.encode().strip():
            raise UsageError(f"{quote(text)} is how the vocabulary spells other text, with id {id_}; choose another")
        if text not in (*self.tokens, *self.special_tokens):
            raise UsageError(
                f"{quote(text)} is an ordinary token, and a role makes it special; add {flag('--special')} for that"
            )
        return id_


def _with_template(pipeline: Pipeline, old_ids: dict[str, int | None]) -> Pipeline:
    """Put each role's token around a text: where the role's old one stood, or else at the start or the end."""
    if not old_ids:
        return pipeline
    layouts = [pipeline.template.items(texts, True) for texts in (1, 2)]
    for role, old_id in old_ids.items():
        id_ = pipeline.required_role(role, flag(f"--{role}", True))
        layouts = [
            _with_token(items, Inserted(id_, pipeline.tokens[id_], 0), old_id, role == "bos") for items in layouts
        ]
    definition = pipeline.definition
    components = definition.components | {"post_processor": template_of(*layouts)}
    return Pipeline(replace(definition, components=components, departs_from_class=True))


def _with_token(items: list[Item], token: Inserted, old_id: int | None, is_before: bool) -> list[Item]:
    slots = [at for at, item in enumerate(items) if isinstance(item, Slot)]
    # BOS and EOS may be one token, so only what stands on the role's side of a text counts.
    side = range(slots[-1]) if is_before else range(slots[0] + 1, len(items))
    found = {at for at in side if isinstance(items[at], Inserted) and items[at][0] in (token.id, old_id)}
    if found:
        return [token._replace(type_id=item.type_id) if at in found else item for at, item in enumerate(items)]
    if len(slots) < len(items):
        return [token, *items] if is_before else [*items, token._replace(type_id=items[-1].type_id)]
    pairs = ((token._replace(type_id=slot.type_id), slot) for slot in items)
    return [item for pair in pairs for item in (pair if is_before else pair[::-1])]


def is_placeholder(token: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(token))


def new_placeholders(pipeline: Pipeline, wanted: int) -> list[str]:
    names = (f"<|reserved_{number}|>" for number in count())
    return list(islice((name for name in names if pipeline.token_to_id(name) is None), wanted))


def _claimed(pipeline: Pipeline, name: str) -> Pipeline:
    """Return the tokenizer with its first free placeholder renamed, and made a special token."""
    if (taken := pipeline.token_to_id(name)) is not None:
        raise UsageError(
            f"{quote(name)} has the id {taken} already; claim another name, or leave out {flag('--claim')}"
        )
    definition, model = pipeline.definition, pipeline.definition.model
    in_use = {*map(pipeline.role_id, ROLES), *template_ids(pipeline.components)}
    in_use |= set(model.merge_ids) if isinstance(model, Bpe) else set()
    template = str(definition.settings.get("chat_template", ""))
    placeholders = (id_ for id_, token in pipeline.tokens.items() if is_placeholder(token) and token not in template)
    if (id_ := min(set(placeholders) - in_use, default=None)) is None:
        raise UsageError(
            f"there is no free placeholder for {quote(name)}; {flag('--special')} adds a token, and train "
            f"{flag('--reserve')} makes some"
        )
    old = pipeline.tokens[id_]
    if isinstance(model, Unigram):
        entries = [name if entry == old else entry for entry in model.entries]
        model = Unigram(entries, model.decimals, unk_id=model.unk_id, byte_fallback=model.byte_fallback)
    else:
        model = model.with_vocab({name if token == old else token: number for token, number in model.vocab.items()})
    added = pipeline.added | {id_: AddedToken(name)}
    settings = definition.with_listed([name])
    if LISTED_TOKENS in settings:
        settings = settings | {LISTED_TOKENS: [token for token in settings[LISTED_TOKENS] if token != old]}
    added_tokens = tuple(token for _, token in sorted(added.items()))
    return Pipeline(replace(definition, model=with_ids(model, added), added_tokens=added_tokens, settings=settings))


def with_new_ids(base: Pipeline, new_ids: dict[int, int]) -> Definition:
    """`new_ids` lists the tokens that stay, in their new order."""
    components = renumbered(base.components, new_ids.__getitem__)
    start = base.definition.decoder_start_id
    return replace(
        base.definition,
        model=_renumbered_model(base, new_ids),
        components=components,
        stop_ids=tuple(new_ids[id_] for id_ in base.definition.stop_ids if id_ in new_ids),
        decoder_start_id=None if start is None else new_ids.get(start),
    )


def with_specials_last(base: Pipeline) -> Definition:
    order = sorted(base.tokens, key=lambda id_: (id_ in base.added, id_))
    return with_new_ids(base, {old: new for new, old in enumerate(order)})


def renumbered(components: Json, new_id: Callable[[int], int]) -> Json:
    """Saved truncation and padding belong to the old model's use, and are left behind."""

    def walk(value: Any, key: str) -> Any:
        if key in ("sep", "cls") and isinstance(value, list):
            return [value[0], new_id(value[1])]
        if key == "ids" and isinstance(value, list):
            return list(map(new_id, value))
        if isinstance(value, dict):
            return {name: walk(item, name) for name, item in value.items()}
        return [walk(item, "") for item in value] if isinstance(value, list) else value

    return components | {
        "post_processor": walk(components.get("post_processor"), ""),
        "truncation": None,
        "padding": None,
    }


def template_ids(components: Json) -> list[int]:
    ids: list[int] = []

    def note(id_: int) -> int:
        ids.append(id_)
        return id_

    renumbered(components, note)
    return ids


def _renumbered_model(base: Pipeline, new_ids: dict[int, int]) -> Model:
    """Added tokens that came after the model's own still do, so HF numbers them as we do."""
    model = base.model
    own = [id_ for id_ in new_ids if id_ in model.tokens]
    if isinstance(model, Unigram):
        entries, decimals = [model.entries[id_] for id_ in own], [model.decimals[id_] for id_ in own]
        unk_id = None if model.unk_id is None else new_ids[model.unk_id]
        return Unigram(entries, decimals, unk_id=unk_id, byte_fallback=model.byte_fallback)
    vocab = {base.tokens[old]: new for old, new in new_ids.items() if new <= new_ids[own[-1]]}
    if not isinstance(model, Bpe):
        return model.with_vocab(vocab)
    merges = (triple for triple in model.triples() if all(id_ in new_ids for id_ in triple))
    return model.with_merges(vocab, array("I", (new_ids[id_] for triple in merges for id_ in triple)))
