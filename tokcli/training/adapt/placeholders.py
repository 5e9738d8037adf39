"""Placeholders keep ids free, so that a model can be given more special tokens without growing its embeddings."""

import re
from dataclasses import replace
from itertools import count, islice

from tokcli.errors import UsageError, quote
from tokcli.models.bpe import Bpe
from tokcli.models.unigram import Unigram
from tokcli.pipeline.added_tokens import AddedToken, with_ids
from tokcli.pipeline.definition import LISTED_TOKENS
from tokcli.pipeline.pipeline import ROLES, Pipeline
from tokcli.training.adapt.renumber import template_ids

# These are our own, and those of Llama 3, GPT-OSS, Gemma, BERT and Mistral. T5's <extra_id_N> are in use.
_PLACEHOLDER = re.compile(
    r"<\|(reserved|unused|reserved_special_token)_\d+_*\|>|[<\[]unused\d+[>\]]|<SPECIAL_\d+>|\[control_\d+\]"
)


def is_placeholder(token: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(token))


def new_placeholders(pipeline: Pipeline, wanted: int) -> list[str]:
    names = (f"<|reserved_{number}|>" for number in count())
    return list(islice((name for name in names if pipeline.token_to_id(name) is None), wanted))


def claimed(pipeline: Pipeline, name: str) -> Pipeline:
    """Return the tokenizer with its first free placeholder renamed, and made a special token."""
    if (taken := pipeline.token_to_id(name)) is not None:
        raise UsageError(f"{quote(name)} has the id {taken} already; claim another name, or leave out --claim")
    definition, model = pipeline.definition, pipeline.definition.model
    in_use = {*map(pipeline.role_id, ROLES), *template_ids(pipeline.components)}
    in_use |= set(model.merge_ids) if isinstance(model, Bpe) else set()
    template = str(definition.settings.get("chat_template", ""))
    placeholders = (id_ for id_, token in pipeline.tokens.items() if is_placeholder(token) and token not in template)
    if (id_ := min(set(placeholders) - in_use, default=None)) is None:
        raise UsageError(
            f"there is no free placeholder for {quote(name)}; --special adds a token, and train --reserve makes some"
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
