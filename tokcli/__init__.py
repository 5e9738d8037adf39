"""Train and apply tokenizers: exact, lossless and fast. What this module exports is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from tokcli.core.errors import InputError, OutputError, TokcliError, TokcliWarning, TokenizerError, UsageError
from tokcli.core.migrations import open_old_pickles

if TYPE_CHECKING:
    from tokcli.api.batches.api import causal_batches, padded_batches, pair_batches
    from tokcli.api.batches.stream import Batches
    from tokcli.api.integrations.api import for_tiktoken, for_transformers
    from tokcli.api.integrations.switch import patch, unpatch
    from tokcli.api.jobs import convert, decode_files, encode_files, inspect
    from tokcli.api.tokenizer import Tokenizer, load
    from tokcli.api.trainer import Trainer
    from tokcli.engine.pipeline.decode_stream import DecodeStream
    from tokcli.engine.pipeline.encoding import Encoding
    from tokcli.rows.chat.encoder import ChatEncoding
    from tokcli.rows.chat.rollout import Rollout
    from tokcli.rows.chunks import Chunk

__version__ = "0.3.0"
__all__ = [
    "Batches",
    "ChatEncoding",
    "Chunk",
    "DecodeStream",
    "Encoding",
    "InputError",
    "OutputError",
    "Rollout",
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
    "patch",
    "unpatch",
]

# Imported on first use, so that a command loads only what it runs.
_HOMES = {
    "Batches": "tokcli.api.batches.stream",
    "ChatEncoding": "tokcli.rows.chat.encoder",
    "Chunk": "tokcli.rows.chunks",
    "DecodeStream": "tokcli.engine.pipeline.decode_stream",
    "Encoding": "tokcli.engine.pipeline.encoding",
    "Rollout": "tokcli.rows.chat.rollout",
    "Tokenizer": "tokcli.api.tokenizer",
    "Trainer": "tokcli.api.trainer",
    "causal_batches": "tokcli.api.batches.api",
    "convert": "tokcli.api.jobs",
    "decode_files": "tokcli.api.jobs",
    "encode_files": "tokcli.api.jobs",
    "for_tiktoken": "tokcli.api.integrations.api",
    "for_transformers": "tokcli.api.integrations.api",
    "inspect": "tokcli.api.jobs",
    "load": "tokcli.api.tokenizer",
    "padded_batches": "tokcli.api.batches.api",
    "pair_batches": "tokcli.api.batches.api",
    "patch": "tokcli.api.integrations.switch",
    "unpatch": "tokcli.api.integrations.switch",
}

open_old_pickles()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tokcli' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
