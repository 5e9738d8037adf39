"""The formats that ids are stored in, and the width of binary ones."""

import os

from tokcli.errors import UsageError, require_choice

FORMATS = ("ids", "tokens", "jsonl", "bin")
WIDTHS = {"uint16": 2, "uint32": 4}

_OF_SUFFIX = {".jsonl": "jsonl", ".bin": "bin"}


def format_for(path: str | None, chosen: str | None) -> str:
    if chosen:
        require_choice("format", chosen, FORMATS)
        return chosen
    suffix = os.path.splitext(path or "")[1].lower()
    if suffix == ".npy":
        raise UsageError(f"{path}: tokcli has no .npy format; use a .bin file, which numpy.fromfile reads")
    return _OF_SUFFIX.get(suffix, "ids")


def width_for(dtype: str | None, id_limit: int) -> int:
    fits_16_bits = id_limit <= 1 << 16
    if dtype is None:
        return 2 if fits_16_bits else 4
    require_choice("dtype", dtype, WIDTHS)
    if dtype == "uint16" and not fits_16_bits:
        raise UsageError(f"this tokenizer's ids go up to {id_limit - 1}, past uint16's 65535; use --dtype uint32")
    return WIDTHS[dtype]
