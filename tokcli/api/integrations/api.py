"""The two functions that make stand-ins."""

import os
from importlib.util import find_spec
from typing import Any

from tokcli.core.errors import UsageError, quote


def for_transformers(tokenizer: Any, **options: Any) -> Any:
    """Return a transformers tokenizer that encodes and decodes on tokcli's engine, with transformers' own results.

    `tokenizer` is a transformers tokenizer, which is copied; a tokcli `Tokenizer`; or a name, which goes to
    `AutoTokenizer.from_pretrained` with `options`. The result is an instance of the model's own class.
    """
    _require("transformers")
    from tokcli.api.integrations.transformers_class import stand_in_for

    return stand_in_for(tokenizer, options)


def for_tiktoken(encoding: Any) -> Any:
    """Return a `tiktoken.Encoding` that encodes and decodes on tokcli's engine, with tiktoken's own results.

    `encoding` is an `Encoding`, which is left as it is, or the name of an encoding or of a model.
    """
    _require("tiktoken")
    import tiktoken

    from tokcli.api.integrations.tiktoken_class import StandInEncoding

    if isinstance(encoding, str):
        encoding = tiktoken.get_encoding(_encoding_name(encoding))
    if not isinstance(encoding, tiktoken.Encoding):
        kind = "a path" if isinstance(encoding, os.PathLike) else quote(encoding)
        raise UsageError(f"expected a tiktoken.Encoding or its name, found {kind}; tokcli.load takes other tokenizers")
    return encoding if isinstance(encoding, StandInEncoding) else StandInEncoding.of(encoding)


def _encoding_name(name: str) -> str:
    import tiktoken

    if name in (names := tiktoken.list_encoding_names()):
        return name
    try:
        return str(tiktoken.encoding_name_for_model(name))
    except KeyError:
        raise UsageError(f"tiktoken has no encoding or model {quote(name)}; choose one of {', '.join(names)}") from None


def _require(library: str) -> None:
    if find_spec(library) is None:
        raise UsageError(f"for_{library} needs {library}; run: pip install {library}")
