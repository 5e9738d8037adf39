"""A `tokenizers.decoders.DecodeStream` in which most steps are one lookup in a table of the engine's."""

from typing import Any

import tokenizers.decoders

from tokcli.api.integrations.transformers_engine import link_of

_LibraryStream = tokenizers.decoders.DecodeStream
_NO_TEXTS: dict[int, str] = {}


class DecodeStream:
    """Each step gives what the library's gives.

    After two steps in a row that gave text, the library's stream holds only the latest id. While that is so, an id of
    whole characters is looked up. Any other goes to a library's stream that starts from the latest id.

    vLLM reads a vocabulary once, and so does this: checking for changes would cost a request more than its steps do.
    """

    def __init__(self, ids: Any = None, skip_special_tokens: bool = False) -> None:
        self._stream: Any = _LibraryStream(ids=ids, skip_special_tokens=skip_special_tokens)
        self._skips_special = skip_special_tokens
        self._texts = _NO_TEXTS
        self._gave_text = False
        self._looked_up: int | None = None  # This is the latest id, unless the library's stream has seen it.

    def step(self, tokenizer: Any, id: Any) -> str | None:
        if type(id) is int and self._texts is not _NO_TEXTS and (text := self._texts[id]):
            self._looked_up = id
            return text
        if self._looked_up is not None:
            self._stream = _LibraryStream(ids=[self._looked_up], skip_special_tokens=self._skips_special)
        follows_text = self._gave_text
        self._texts, self._gave_text, self._looked_up = _NO_TEXTS, False, None
        found: str | None = self._stream.step(tokenizer, id)
        self._gave_text = bool(found)
        if found and follows_text and (link := link_of(tokenizer)):
            if not (link.current or link.refusal):
                link.refresh(tokenizer)
            if link.current and (texts := link.current.engine.inner_texts) is not None:
                self._texts = texts
        return found
