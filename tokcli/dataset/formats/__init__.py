"""The formats that ids are stored in. Each is a module of this package, named as `--format` names it."""

from functools import cache
from importlib import import_module

from tokcli.core.errors import UsageError, require_choice, stop
from tokcli.corpus.sources import suffix_of
from tokcli.dataset.formats.base import Format

FORMATS = ("ids", "tokens", "jsonl", "parquet", "bin", "npy", "llmc", "megatron", "ds")

# Other programs would take a file with one of these suffixes for something that tokcli does not write.
_FOREIGN_SUFFIXES = (
    ".7z .arrow .avro .br .csv .db .feather .gguf .h5 .hdf5 .idx .json .lz4 .lzma .mds .npz .orc .pickle .pkl .pt "
    ".pth .safetensors .sqlite .tar .tfrecord .tgz .tsv .txt .xlsx .zip"
)


@cache
def format_named(name: str) -> Format:
    require_choice("format", name, FORMATS)
    format_: Format = import_module(f"{__name__}.{name}").FORMAT
    return format_


def implied_format(path: str | None) -> Format | None:
    """Where several formats have a suffix, it stands for the first."""
    suffix = suffix_of(path or "")
    return next((one for one in map(format_named, FORMATS) if suffix in one.suffixes), None) if suffix else None


def format_for(path: str | None, chosen: str | None) -> Format:
    return format_named(chosen) if chosen else implied_format(path) or format_named("ids")


def format_by_header(head: bytes) -> Format | None:
    return next((one for one in map(format_named, FORMATS) if one.recognises(head)), None)


def check_suffix(path: str, format_: Format | None) -> None:
    """Stop if an output's suffix promises another format. None is for decoded text."""
    suffix = suffix_of(path)
    is_own = suffix in ((*format_.suffixes, *format_.other_suffixes) if format_ else (".txt",))
    if not is_own and (suffix in _FOREIGN_SUFFIXES.split() or implied_format(path)):
        content = format_.content if format_ else "plain text"
        better = format_.suffix if format_ and format_.suffixes else ".txt"
        others = " (or .bin, .npy, .jsonl or .parquet for training data)" * (format_ is format_named("ids"))
        stop(f"{path} would hold {content}, which is not what {suffix} promises; name it {better}{others}", UsageError)
