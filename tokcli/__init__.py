"""Train and apply tokenizers: exact, lossless and fast. What this module exports is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from tokcli.errors import InputError, OutputError, TokcliError, TokcliWarning, TokenizerError, UsageError

if TYPE_CHECKING:
    from tokcli.chat.encoder import ChatEncoding
    from tokcli.engine.batches.api import causal_batches, padded_batches, pair_batches
    from tokcli.engine.batches.stream import Batches
    from tokcli.engine.trainer import Trainer
    from tokcli.pipeline.decode_stream import DecodeStream
    from tokcli.pipeline.encoding import Encoding
    from tokcli.tokenizer import Tokenizer, load

__version__ = "0.1.0"
__all__ = [
    "Batches",
    "ChatEncoding",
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
    "causal_batches",
    "load",
    "padded_batches",
    "pair_batches",
]

# Imported on first use, so that a command loads only what it runs.
_HOMES = {
    "Batches": "tokcli.engine.batches.stream",
    "ChatEncoding": "tokcli.chat.encoder",
    "DecodeStream": "tokcli.pipeline.decode_stream",
    "Encoding": "tokcli.pipeline.encoding",
    "Tokenizer": "tokcli.tokenizer",
    "Trainer": "tokcli.engine.trainer",
    "causal_batches": "tokcli.engine.batches.api",
    "load": "tokcli.tokenizer",
    "padded_batches": "tokcli.engine.batches.api",
    "pair_batches": "tokcli.engine.batches.api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tokcli' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
