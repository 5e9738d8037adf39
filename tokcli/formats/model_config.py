"""The ids and the vocabulary's size in a model's config.json and generation_config.json."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from tokcli.engine.pipeline.spec import Json

# Each holds an id, or lists or a dict of them. Speech models number their sounds with keys of the same form.
_IDS = re.compile(
    r"(?!.*(codec|codebook|t2u)_)(.*token_(ids?|index|indices)|.*suppress_tokens|.*_words_ids|.*_to_(code_)?id"
    r"|(bos|eos|pad|unk|mask)_index|(.*_)?(bos|eos|pad|sep|start|end|patch|newline)_id)"
)
# Each holds pairs, with the ids at this place, beside a position or a bias.
_PAIRS = {"forced_decoder_ids": 1, "sequence_bias": 0}
_SIZES = re.compile(r"(?!type_)(.*vocab_size.*|n_vocab|n_words)")
_TEXT_MODELS = ("text_config", "llm_config", "language_config", "decoder")


def sections(config: Json) -> Iterator[Json]:
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from sections(value)


def text_section(config: Json) -> Json:
    """A model that also sees or hears keeps the settings of its language model apart."""
    return next((config[key] for key in _TEXT_MODELS if isinstance(config.get(key), dict)), config)


def other_sizes(config: Json) -> set[int]:
    """Return the numbers that may be the size of something other than the vocabulary, such as a list of labels."""
    values = (value for part in sections(config) for key, value in part.items() if not _SIZES.fullmatch(key))
    return {len(value) if isinstance(value, dict) else value for value in values if isinstance(value, int | dict)}


def with_ids(config: Json, new_id: Callable[[int], int], sizes: dict[int, int]) -> Json:
    """Return a copy with each id changed, and each size of the vocabulary that is a key of `sizes`."""

    def ids(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: ids(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(ids, value))
        whole = re.fullmatch(r"([0-9]{1,9})(\.0)?", str(value))  # Some tools write 2.0 or "2" for an id.
        return new_id(int(whole[1])) if whole else value

    def changed(key: str, value: Any) -> Any:
        if key in _PAIRS and isinstance(value, list) and all(isinstance(pair, list) for pair in value):
            return [[ids(item) if at == _PAIRS[key] else item for at, item in enumerate(pair)] for pair in value]
        if _IDS.fullmatch(key):
            return ids(value)
        if _SIZES.fullmatch(key) and type(value) is int:
            return sizes.get(value, value)
        if not isinstance(value, dict):
            return value
        # A part with another vocabulary, such as a codec, has ids of its own.
        is_foreign = type(size := value.get("vocab_size")) is int and size not in sizes
        return value if is_foreign else with_ids(value, new_id, sizes)

    return {key: changed(key, value) for key, value in config.items()}
