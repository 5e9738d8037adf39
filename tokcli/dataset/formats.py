"""The formats that ids are stored in, and the width of binary ones."""

import os

from tokcli.errors import UsageError, require_choice

FLAT_FORMATS = ("bin", "npy", "llmc")  # one run of ids, which does not say where documents end
BINARY_FORMATS = (*FLAT_FORMATS, "megatron")
FORMATS = ("ids", "tokens", "jsonl", *BINARY_FORMATS)
WIDTHS = {"uint16": 2, "uint32": 4}
SUFFIXES = {name: f".{name}" for name in FORMATS} | {"llmc": ".bin", "megatron": ".bin"}

_OF_SUFFIX = {".jsonl": "jsonl", ".bin": "bin", ".npy": "npy"}
_MEGATRON_16_BIT_SIZE = 65499


def format_for(path: str | None, chosen: str | None) -> str:
    if chosen:
        require_choice("format", chosen, FORMATS)
        return chosen
    return _OF_SUFFIX.get(os.path.splitext(path or "")[1].lower(), "ids")


def width_for(dtype: str | None, vocab_size: int, format_: str = "bin") -> int:
    fits_16_bits = vocab_size <= 1 << 16
    if dtype is None:
        return 2 if fits_16_bits and (format_ != "megatron" or vocab_size <= _MEGATRON_16_BIT_SIZE) else 4
    require_choice("dtype", dtype, WIDTHS)
    if dtype == "uint16" and not fits_16_bits:
        raise UsageError(f"this tokenizer's ids go up to {vocab_size - 1}, past uint16's 65535; use --dtype uint32")
    return WIDTHS[dtype]


def dtype_name(width: int, format_: str) -> str:
    """Megatron has no uint32. No id reaches 2**31, so int32 has the same bytes."""
    return "int32" if (format_, width) == ("megatron", 4) else f"uint{8 * width}"
