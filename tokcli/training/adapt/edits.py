"""Small changes to a tokenizer that need no corpus. No id moves."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from tokcli.errors import UsageError, quote, require_range, warn
from tokcli.pipeline.added_tokens import AddedToken, with_ids
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.post_processors import Inserted, Item, Slot, template_of
from tokcli.pipeline.spec import MAX_ID
from tokcli.text.byte_alphabet import unspell
from tokcli.training.adapt.placeholders import claimed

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
        require_range("--pad-to-multiple-of", self.multiple, 1, _MAX_MULTIPLE)
        if base.base and (self.multiple or any(vars(replace(self, chat_template=None)).values())):
            raise UsageError("Marian's files have no place for more tokens or another template; leave out the edits")
        if self.tokens or self.special_tokens or self.claims:
            base = base.as_in_hf  # SentencePiece would not find them.
        for name in self.claims:
            self._check_text(base, name)
            base = claimed(base, name)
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
            raise UsageError(f"{quote(text)} is an ordinary token, and a role makes it special; add --special for that")
        return id_


def _with_template(pipeline: Pipeline, old_ids: dict[str, int | None]) -> Pipeline:
    """Put each role's token around a text: where the role's old one stood, or else at the start or the end."""
    if not old_ids:
        return pipeline
    layouts = [pipeline.template.items(texts, True) for texts in (1, 2)]
    for role, old_id in old_ids.items():
        id_ = pipeline.required_role(role, f"--{role}")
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
