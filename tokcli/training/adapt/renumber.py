"""Giving a tokenizer's tokens other ids, in its model and in the components that hold ids."""

from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.models.unigram import Unigram
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.spec import Json


def with_new_ids(base: Pipeline, new_ids: dict[int, int]) -> Definition:
    """`new_ids` lists the tokens that stay, in their new order."""
    components = renumbered(base.components, new_ids.__getitem__)
    start = base.definition.decoder_start_id
    return replace(
        base.definition,
        model=_renumbered_model(base, new_ids),
        components=components,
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
