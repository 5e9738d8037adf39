"""A dictionary from the counts of another tokenizer's tokens."""

from collections.abc import Iterable

from tokcli.errors import UsageError
from tokcli.models.word_level import WordLevel
from tokcli.pipeline.added_tokens import AddedToken
from tokcli.pipeline.definition import DICTIONARY_LANGUAGE, Definition
from tokcli.pipeline.moses import Moses
from tokcli.pipeline.pipeline import Pipeline

ROLES = {"pad": "<pad>", "unk": "<unk>", "bos": "<s>", "eos": "</s>"}


def special_tokens(more: Iterable[str], size: int) -> list[str]:
    specials = list(dict.fromkeys((*ROLES.values(), *more)))
    if size <= len(specials):
        raise UsageError(
            f"a dictionary of {size} holds only special tokens; give --vocab-size {len(specials) + 1} or more"
        )
    return specials


def make_dictionary(
    base: Pipeline, counts: dict[int, float], specials: list[str], size: int, min_count: int
) -> Definition:
    """`counts` are in order of first appearance, which settles ties."""
    ranked = sorted((id_ for id_ in counts if counts[id_] >= min_count), key=lambda id_: -counts[id_])
    common = (base.tokens[id_] for id_ in ranked if id_ != base.model.unk_id)
    tokens = list(dict.fromkeys((*specials, *common)))[:size]
    model = WordLevel({token: id_ for id_, token in enumerate(tokens)}, ROLES["unk"])
    # By itself, the file reads the base's tokens with spaces between them.
    components = {"pre_tokenizer": {"type": "WhitespaceSplit"}, "decoder": base.components["decoder"]}
    moses = base.definition.segmenter
    settings = {DICTIONARY_LANGUAGE: moses.lang} if isinstance(moses, Moses) else {}
    return Definition(model, components, tuple(map(AddedToken, specials)), {**ROLES}, settings)
