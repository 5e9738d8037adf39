"""Decoding ids as they arrive."""

import codecs
from collections.abc import Callable
from os.path import commonprefix

_CONTEXT = 8  # ids that are decoded again, since a token's text may depend on those before it


class DecodeStream:
    """Made by `Tokenizer.decode_stream`. Its strings add up to `decode_bytes`, read as UTF-8."""

    def __init__(self, decode_bytes: Callable[[list[int]], bytes], skipped: frozenset[int]) -> None:
        self._decode_bytes = decode_bytes
        self._skipped = skipped
        self._ids: list[int] = []
        self._done = b""
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def step(self, id_: int) -> str:
        """The text that this id completes, which is empty while a character is unfinished."""
        if id_ in self._skipped:
            return ""
        text = self._decode_bytes([*self._ids, id_])
        self._ids.append(id_)
        if not text.startswith(self._done):
            return ""
        new = text[len(self._done) :]
        if new and len(self._ids) > 2 * _CONTEXT:
            del self._ids[:-_CONTEXT]
            text = self._decode_bytes(self._ids)
        self._done = text
        return self._characters.decode(new)

    def finish(self) -> str:
        """What is still held back: U+FFFD, if the last character was left unfinished."""
        text = self._decode_bytes(self._ids)
        rest = text[len(commonprefix((text, self._done))) :]
        self._ids, self._done = [], b""
        return self._characters.decode(rest, final=True)
