"""Train and apply tokenizers: exact, lossless and fast. What this module exports is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from tokcli.errors import InputError, OutputError, TokcliError, TokcliWarning, TokenizerError, UsageError

if TYPE_CHECKING:
    from tokcli.engine.trainer import Trainer
    from tokcli.pipeline.decode_stream import DecodeStream
    from tokcli.pipeline.encoding import Encoding
    from tokcli.tokenizer import Tokenizer, load

__version__ = "0.1.0"
__all__ = [
    "DecodeStream",
    "Encoding",
    "InputError",
    "OutputError",
    "TokcliError",
    "TokcliWarning",
    "Tokenizer",
    "TokenizerError",
    "Trainer",
    "UsageError",
    "load",
]

# Imported on first use, so that a command loads only what it runs.
_HOMES = {
    "DecodeStream": "tokcli.pipeline.decode_stream",
    "Encoding": "tokcli.pipeline.encoding",
    "Tokenizer": "tokcli.tokenizer",
    "Trainer": "tokcli.engine.trainer",
    "load": "tokcli.tokenizer",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tokcli' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
