"""Train and apply tokenizers: exact, lossless and fast. What this module exports is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from tokcli.errors import InputError, OutputError, TokcliError, TokcliWarning, TokenizerError, UsageError

if TYPE_CHECKING:
    from tokcli.batches.api import causal_batches, padded_batches, pair_batches
    from tokcli.batches.stream import Batches
    from tokcli.calls.chunks import Chunk
    from tokcli.chat.encoder import ChatEncoding
    from tokcli.integrations.api import for_tiktoken, for_transformers
    from tokcli.jobs.api import convert, decode_files, encode_files, inspect
    from tokcli.jobs.train.trainer import Trainer
    from tokcli.pipeline.decode_stream import DecodeStream
    from tokcli.pipeline.encoding import Encoding
    from tokcli.tokenizer import Tokenizer, load

__version__ = "0.2.0"
__all__ = [
    "Batches",
    "ChatEncoding",
    "Chunk",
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
    "convert",
    "decode_files",
    "encode_files",
    "for_tiktoken",
    "for_transformers",
    "inspect",
    "load",
    "padded_batches",
    "pair_batches",
]

# Imported on first use, so that a command loads only what it runs.
_HOMES = {
    "Batches": "tokcli.batches.stream",
    "ChatEncoding": "tokcli.chat.encoder",
    "Chunk": "tokcli.calls.chunks",
    "DecodeStream": "tokcli.pipeline.decode_stream",
    "Encoding": "tokcli.pipeline.encoding",
    "Tokenizer": "tokcli.tokenizer",
    "Trainer": "tokcli.jobs.train.trainer",
    "causal_batches": "tokcli.batches.api",
    "convert": "tokcli.jobs.api",
    "decode_files": "tokcli.jobs.api",
    "encode_files": "tokcli.jobs.api",
    "for_tiktoken": "tokcli.integrations.api",
    "for_transformers": "tokcli.integrations.api",
    "inspect": "tokcli.jobs.api",
    "load": "tokcli.tokenizer",
    "padded_batches": "tokcli.batches.api",
    "pair_batches": "tokcli.batches.api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tokcli' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
