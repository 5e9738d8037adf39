"""A tokenizer's hash, which manifests store. It is the same however the tokenizer's files are spelled."""

import sys
from array import array
from typing import Any

import orjson

from tokcli.engine.models.base import Model
from tokcli.engine.models.bpe import Bpe, FastBpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.definition import FILE_TEMPLATE
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.storage.checksums import new_hash


def fingerprint(pipeline: Pipeline) -> dict[str, Any]:
    """Stored manifests depend on this recipe: a change to it is a new version of their format."""
    model = pipeline.definition.model
    added = sorted((id_, *token) for id_, token in pipeline.added.items())
    base = pipeline.base and fingerprint(pipeline.base)["sha256"]
    template = pipeline.definition.settings.get(FILE_TEMPLATE, pipeline.components["post_processor"])
    before, after = (
        [pipeline.components | {"post_processor": template}, added, base, model.unk_token, _settings(model)],
        [],
    )
    if (dialect := pipeline.definition.dialect) and not dialect.is_slight:
        after.append([dialect.finds_special_tokens, dialect.user_symbols])
    digest = model.derived(orjson.dumps(["fingerprint", before, after]), lambda: _digest(model, before, after))
    return {"sha256": digest.hex(), "vocab_size": pipeline.vocab_size}


def _digest(model: Model, before: list[Any], after: list[Any]) -> bytes:
    ids = sorted(listed := list(model.vocab.values()))
    tokens = list(model.vocab) if ids == listed else sorted(model.vocab, key=model.vocab.__getitem__)
    digest = new_hash("sha256")
    digest.update(orjson.dumps([*before, tokens, *after], option=orjson.OPT_SORT_KEYS))
    for numbers in (array("I", ids), *_tables(model)):
        if sys.byteorder == "big":
            numbers = numbers[:]
            numbers.byteswap()
        digest.update(numbers)
    return bytes(digest.digest())


def _settings(model: Model) -> list[Any]:
    if isinstance(model, Bpe):
        return ["BPE", model.prefix, model.suffix, model.fuse_unk, model.byte_fallback, model.ignore_merges]
    if isinstance(model, WordPiece):
        return ["WordPiece", model.prefix, model.max_word_length]
    if isinstance(model, Unigram):
        return ["Unigram", model.byte_fallback]
    return ["fastBPE", model.merges] if isinstance(model, FastBpe) else ["WordLevel"]


def _tables(model: Model) -> "list[array[Any]]":
    if isinstance(model, Unigram):
        return [array("d", model.scores)]
    return [model.merge_ids] if isinstance(model, Bpe) else []
