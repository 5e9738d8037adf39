"""An existing tokenizer as the start of a new one."""

from dataclasses import replace

from tokcli.errors import TokenizerError, UsageError, quote
from tokcli.pipeline.added_tokens import AddedToken
from tokcli.pipeline.pipeline import Pipeline
from tokcli.training.adapt.renumber import template_ids
from tokcli.training.options import TrainingOptions


def check_ids(base: Pipeline) -> None:
    """Such a tokenizer can encode, but nothing sound can be derived from it."""
    if base.base:
        raise UsageError(
            "a tokenizer with a dictionary, as Marian's are, cannot be trained further; give the one without it"
        )
    for id_ in template_ids(base.components):
        if id_ not in base.tokens:
            raise TokenizerError(f"the tokenizer's post_processor inserts the id {id_}, which no token has; mend it")
    for token, id_ in base.model.vocab.items():
        if base.tokens[id_] != token:
            raise TokenizerError(
                f"the tokenizer gives the id {id_} to both {quote(token)} and {quote(base.tokens[id_])}; mend it"
            )


def with_specials(base: Pipeline, options: TrainingOptions, *, may_add: bool) -> Pipeline:
    """Return the tokenizer with the special tokens and roles that the options name."""
    added = {token.content for token in base.added.values()}
    new = [token for token in dict.fromkeys((*options.special_tokens, *options.roles.values())) if token not in added]
    for token in new:
        if token in base.model.vocab:
            raise UsageError(f"{quote(token)} is an ordinary token, and would change as a special one; choose another")
        if not may_add:
            raise UsageError(f"{quote(token)} is not in the vocabulary; add it with --extend first")
    if new and base.vocab_size > len(base.tokens):
        raise UsageError("the vocabulary has gaps in its ids, so HF would renumber a new special token; leave it out")
    roles = base.definition.roles | options.roles
    if base.role_id("pad") is None and not roles.get("pad") and (eos := base.role_id("eos")) is not None:
        roles["pad"] = roles.get("eos") or base.tokens[eos]  # so that a batch can be padded
    added_tokens = (*base.definition.added_tokens, *map(AddedToken, new))
    settings = base.definition.with_listed(token for token in new if token not in options.roles.values())
    return Pipeline(replace(base.definition, added_tokens=added_tokens, roles=roles, settings=settings))
