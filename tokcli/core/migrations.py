"""What exists only so that data which an earlier release stored still opens."""

import sys
from importlib import import_module
from types import ModuleType

# A pickle names each class by its module. These are the modules of 0.1 and 0.2, with the names and their homes now.
_PICKLED = {
    "calls.chunks": {"Chunk": "rows.chunks"},
    "chat.encoder": {"ChatEncoding": "rows.chat.encoder"},
    "integrations.tiktoken_class": {"StandInEncoding": "api.integrations.tiktoken_class"},
    "integrations.transformers_class": {"_new_stand_in": "api.integrations.transformers_class"},
    "integrations.transformers_engine": {"Link": "api.integrations.transformers_engine"},
    "models.bpe": {"Bpe": "engine.models.bpe"},
    "models.fastbpe": {"FastBpe": "engine.models.bpe"},
    "models.unigram": {"Unigram": "engine.models.unigram"},
    "models.word_level": {"WordLevel": "engine.models.base"},
    "models.wordpiece": {"WordPiece": "engine.models.wordpiece"},
    "pipeline.added_tokens": {"AddedToken": "engine.pipeline.added_tokens"},
    "pipeline.definition": {"Definition": "engine.pipeline.definition"},
    "pipeline.dialect": {"Dialect": "engine.pipeline.dialect"},
    "pipeline.encoding": {"Encoding": "engine.pipeline.encoding"},
    "pipeline.moses": {"Moses": "engine.pipeline.moses"},
    "tokenizer": {"_unpickle": "api.tokenizer"},
}


class _Moved(ModuleType):
    """A module that is gone, which gives `pickle` the names that it had."""

    def __getattr__(self, name: str) -> object:
        home = _PICKLED[self.__name__.removeprefix("tokcli.")].get(name)
        if home is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"tokcli.{home}"), name)


def open_old_pickles() -> None:
    sys.modules.update({f"tokcli.{name}": _Moved(f"tokcli.{name}") for name in _PICKLED})
