"""The options of a call of a transformers tokenizer, in the engine's terms."""

from typing import Any, NamedTuple

from tokcli.calls.arranged import Padding
from tokcli.integrations.transformers_engine import CallSettings, Current
from tokcli.kernels.rows import MAX_LENGTH
from tokcli.pipeline.truncation import SIDES, Truncation

# For each key of the result that a flag can ask for, this is the column's name in an encoding.
_OPTIONAL = {
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
    "special_tokens_mask": "special_tokens_mask",
}


class CallPlan(NamedTuple):
    """What one call has to compute and return."""

    current: Current
    settings: CallSettings
    keys: list[str]
    columns: list[str]  # There is one for each key.
    has_offsets: bool
    has_lengths: bool
    has_overflow: bool
    tensor_kind: Any
    warns_of_length: bool


def plan_call(tokenizer: Any, options: dict[str, Any], current: Current) -> CallPlan | None:
    """`options` are those of `_encode_plus`, with its defaults. None leaves an odd value to transformers."""
    if not (settings := _settings(tokenizer, options, current)):
        return None
    wanted = {key: options[f"return_{key}"] for key in _OPTIONAL}
    for key in ("token_type_ids", "attention_mask"):
        wanted[key] = key in tokenizer.model_input_names if wanted[key] is None else wanted[key]
    keys = [key for key in _OPTIONAL if wanted[key]]
    return CallPlan(
        current,
        settings,
        ["input_ids", *keys],
        ["ids", *(_OPTIONAL[key] for key in keys)],
        has_offsets=bool(options["return_offsets_mapping"]),
        has_lengths=bool(options["return_length"]),
        has_overflow=bool(options["return_overflowing_tokens"]),
        tensor_kind=options["return_tensors"],
        warns_of_length=options["max_length"] is None and bool(options["verbose"]),
    )


def _settings(tokenizer: Any, options: dict[str, Any], current: Current) -> CallSettings | None:
    max_length, stride, multiple = options["max_length"], options["stride"], options["pad_to_multiple_of"]
    splits = (
        tokenizer.split_special_tokens if options["split_special_tokens"] is None else options["split_special_tokens"]
    )
    flags = splits, options["add_special_tokens"], options["is_split_into_words"]
    cutting, filling = options["truncation_strategy"].value, options["padding_strategy"].value
    side = options["padding_side"] or tokenizer.padding_side
    sizes = [size for size in (max_length, None if stride == 0 else stride, multiple) if size is not None]
    if (
        any(type(flag) is not bool for flag in flags)
        or not all(type(size) is int and 0 < size <= MAX_LENGTH for size in sizes)
        or not (side in SIDES and tokenizer.truncation_side in SIDES and type(stride) is int)
    ):
        return None
    truncation = padding = None
    if cutting != "do_not_truncate":
        # tokenizers checks the stride against the room for a single text, whatever the call holds.
        if max_length is None or stride >= max_length - (len(current.layouts.get(True, False).items[0]) - 1):
            return None
        truncation = Truncation(max_length, stride, cutting, tokenizer.truncation_side)
    if filling != "do_not_pad":
        length, token = max_length if filling == "max_length" else None, tokenizer.pad_token
        id_ = tokenizer._convert_token_to_id_with_added_voc(token)
        padding = Padding(length, multiple or 1, side, id_, token, tokenizer.pad_token_type_id)
    return CallSettings(truncation, padding, *flags)
