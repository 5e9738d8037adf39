"""The formats that ids are stored in, and the width of binary ones."""

from collections.abc import Mapping
from typing import Any

from tokcli.corpus.sources import suffix_of
from tokcli.errors import UsageError, require_choice, stop

FLAT_FORMATS = ("bin", "npy", "llmc")  # one run of ids, which does not say where documents end
INDEXED_FORMATS = ("megatron", "ds")  # ids, with an index of the documents in a file beside them
BINARY_FORMATS = (*FLAT_FORMATS, *INDEXED_FORMATS)
RECORD_FORMATS = ("jsonl", "parquet")  # they have a place for labels and other columns
FORMATS = ("ids", "tokens", *RECORD_FORMATS, *BINARY_FORMATS)
PREFERENCE_IDS = ("prompt_ids", "chosen_ids", "rejected_ids")  # a preference pair has these in place of input_ids
WIDTHS = {"uint16": 2, "uint32": 4}
SUFFIXES = {name: f".{name}" for name in FORMATS} | {"llmc": ".bin", "megatron": ".bin"}

_OF_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".bin": "bin",
    ".npy": "npy",
    ".ds": "ds",
}
# Other programs would take a file with one of these suffixes for something that tokcli does not write.
_FOREIGN_SUFFIXES = (
    ".7z .arrow .avro .br .csv .db .feather .gguf .h5 .hdf5 .idx .json .lz4 .lzma .mds .npz .orc .pickle .pkl .pt "
    ".pth .safetensors .sqlite .tar .tfrecord .tgz .tsv .xlsx .zip"
)
_MEGATRON_16_BIT_SIZE = 65499


def format_for(path: str | None, chosen: str | None) -> str:
    if chosen:
        require_choice("format", chosen, FORMATS)
        return chosen
    return _OF_SUFFIX.get(suffix_of(path or ""), "ids")


def check_suffix(path: str, format_: str | None) -> None:
    """Stop if an output's suffix promises another format. None is for decoded text."""
    suffix = suffix_of(path)
    promised = _OF_SUFFIX.get(suffix)
    if promised:
        is_true = format_ is not None and SUFFIXES[format_] == SUFFIXES[promised]
    elif suffix == ".txt":
        is_true = format_ in (None, "ids", "tokens", "jsonl")
    else:
        is_true = suffix not in _FOREIGN_SUFFIXES.split() or (format_, suffix) in (
            ("megatron", ".idx"),
            ("jsonl", ".json"),
        )
    if not is_true:
        content = {None: "plain text", "ids": "lines of ids"}.get(format_, f"the format {format_}")
        better = ".txt" if format_ in (None, "ids", "tokens") else SUFFIXES[format_ or ""]
        others = " (or .bin, .npy, .jsonl or .parquet for training data)" * (format_ == "ids")
        stop(f"{path} would hold {content}, which is not what {suffix} promises; name it {better}{others}", UsageError)


def column_names(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the columns that a manifest's settings lead to. Only a Parquet file with no rows needs to be told."""
    names = {
        "offsets": ("tokens", "offsets"),
        "word_ids": ("word_ids",),
        "chunk": ("text", "start", "end"),
        "attention_mask": ("attention_mask",),
        "labels": ("labels",),
        "chat": ("labels",),
        "target": ("labels",),
        "pack": ("seq_lengths",),
    }
    return "input_ids", *(name for key in names if settings.get(key) for name in names[key])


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
