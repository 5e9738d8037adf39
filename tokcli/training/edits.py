"""Small changes to a tokenizer that need no corpus. No id moves."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tokcli.errors import UsageError, quote, require_range
from tokcli.pipeline.added_tokens import AddedToken, with_ids
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.presets import template_around
from tokcli.pipeline.spec import MAX_ID

_MAX_MULTIPLE = 1 << 16


@dataclass(frozen=True)
class Edits:
    tokens: Sequence[str] = ()
    special_tokens: Sequence[str] = ()
    roles: dict[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    multiple: int | None = None
    bos: bool = False
    eos: bool = False

    def apply(self, base: Pipeline) -> Pipeline:
        """New ids go to the tokens, then the special tokens, then the roles' tokens, then the padding."""
        if self == Edits():
            return base
        require_range("--pad-to-multiple-of", self.multiple, 1, _MAX_MULTIPLE)
        added, size = dict(base.added), base.id_limit
        new_roles = [token for token in self.roles.values() if base.token_to_id(token) is None]
        wanted = dict.fromkeys(self.tokens, False) | dict.fromkeys((*self.special_tokens, *new_roles), True)
        for text, is_special in wanted.items():
            if not text or any("\ud800" <= char <= "\udfff" for char in text):
                raise UsageError(f"{quote(text)} cannot be a token; give text that is not empty")
            id_ = base.token_to_id(text)
            if id_ is not None and id_ not in added and base.token_bytes([id_])[id_].strip() != text.encode().strip():
                raise UsageError(
                    f"{quote(text)} is how the vocabulary spells other text, with id {id_}; choose another"
                )
            id_, size = (size, size + 1) if id_ is None else (id_, size)
            token = added.get(id_, AddedToken(text, special=is_special))
            added[id_] = token._replace(special=token.special or is_special)
        added |= {id_: AddedToken(f"<|unused_{id_}|>") for id_ in range(size, size + -size % (self.multiple or 1))}
        require_range("the largest id", max(added, default=0), 0, MAX_ID)
        definition = base.definition
        settings = definition.settings | ({"chat_template": self.chat_template} if self.chat_template else {})
        edited = Pipeline(
            replace(
                definition,
                model=with_ids(definition.model, added),
                added_tokens=tuple(token for _, token in sorted(added.items())),
                roles=definition.roles | self.roles,
                settings=settings,
            )
        )
        return with_template(edited, bos=self.bos, eos=self.eos)


def with_template(pipeline: Pipeline, *, bos: bool, eos: bool) -> Pipeline:
    """So that it puts BOS before each text and EOS after it, where it does not yet."""
    before, after = around = pipeline.template.around(True)
    before = (
        before
        if not bos or pipeline.required_role("bos", "--bos") in before
        else [pipeline.required_role("bos", "--bos"), *before]
    )
    after = (
        after
        if not eos or pipeline.required_role("eos", "--eos") in after
        else [*after, pipeline.required_role("eos", "--eos")]
    )
    if (before, after) == around:
        return pipeline
    template = template_around(*({pipeline.tokens[id_]: id_ for id_ in ids} for ids in (before, after)))
    definition = pipeline.definition
    return Pipeline(replace(definition, components=definition.components | {"post_processor": template}))
