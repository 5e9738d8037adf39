"""Decoding ids as they arrive."""

import codecs
import re
from collections.abc import Callable
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from tokcli.core.errors import InputError, UsageError, quote

if TYPE_CHECKING:
    from tokcli.engine.pipeline.dialect import Denormalize

_CONTEXT = 8  # ids that are decoded again, since a token's text may depend on those before it


class DecodeStream:
    """Made by `Tokenizer.decode_stream`. Its strings add up to what `decode` gives."""

    stopped = False  # A stop string has been found.

    def __init__(self, decode_bytes: Callable[[list[int]], bytes], skipped: frozenset[int], errors: str) -> None:
        self._decode_bytes = decode_bytes
        self._skipped = skipped
        self._ids: list[int] = []
        self._done = b""
        self._characters = codecs.getincrementaldecoder("utf-8")(errors)

    def follow(self, ids: list[int]) -> None:
        """Go on after these ids. Only the last few can change the text of the next."""
        for id_ in ids[-4 * _CONTEXT :]:
            self.step(id_)

    def step(self, id_: int) -> str:
        """Return the text that this id completes, which is empty while a character is unfinished."""
        id_ = _as_number(id_)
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
        """Return what is still held back: U+FFFD, if the last character was left unfinished."""
        text = self._decode_bytes(self._ids)
        rest = text[len(commonprefix((text, self._done))) :]
        self._ids, self._done = [], b""
        return self._characters.decode(rest, final=True)


class TokenwiseStream(DecodeStream):
    """A stream for a decoder under which every id but the first always adds the same bytes.

    Most steps are one lookup in a table, which costs less than a call into the kernels would.
    """

    def __init__(
        self,
        decode_bytes: Callable[[list[int]], bytes],
        skipped: frozenset[int],
        errors: str,
        inner_bytes: Callable[[int], bytes],
        inner_texts: dict[int, str],
    ) -> None:
        """`inner_texts` gathers the ids that are whole characters, and streams may share it."""
        super().__init__(decode_bytes, skipped, errors)
        self._inner_bytes, self._inner_texts = inner_bytes, inner_texts
        self._has_begun = False
        self._usable: dict[int, str] = {}  # It is empty before the first id, and while a character is unfinished.

    def step(self, id_: int) -> str:
        try:
            return self._usable[id_]
        except (KeyError, TypeError):
            pass
        return self._unusual_step(_as_number(id_))

    def finish(self) -> str:
        self._has_begun, self._usable = False, {}
        return self._characters.decode(b"", final=True)

    def _unusual_step(self, id_: int) -> str:
        if id_ in self._usable:
            return self._usable[id_]
        if id_ in self._skipped:
            return ""
        text = self._characters.decode(self._inner_bytes(id_) if self._has_begun else self._decode_bytes([id_]))
        is_unfinished = bool(self._characters.getstate()[0])
        if self._usable is self._inner_texts and not is_unfinished:
            self._inner_texts[id_] = text
        self._has_begun, self._usable = True, {} if is_unfinished else self._inner_texts
        return text


class DenormalizedStream(DecodeStream):
    """A stream that holds back the text which the denormalizer's rules may yet change."""

    def __init__(
        self, decode_bytes: Callable[[list[int]], bytes], skipped: frozenset[int], errors: str, rules: "Denormalize"
    ) -> None:
        super().__init__(decode_bytes, skipped, errors)
        self._rules, self._held = rules, ""

    def step(self, id_: int) -> str:
        text, self._held = self._rules.settled(self._held + super().step(id_))
        return text

    def finish(self) -> str:
        rest, self._held = [self._held, super().finish()], ""
        return self._rules.apply(rest, False)[0]


class StoppingStream(DecodeStream):
    """A stream that ends before a stop string, and holds back the text which may be the start of one."""

    def __init__(self, stream: DecodeStream, stops: list[str]) -> None:
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise UsageError(f"stop cannot be {quote(stops)}; give strings that are not empty")
        self._stream, self._stops, self._held = stream, re.compile("|".join(map(re.escape, stops))), ""
        self._starts = {stop[:size] for stop in stops for size in range(len(stop))}
        self._longest = max(map(len, stops))

    def step(self, id_: int) -> str:
        return "" if self.stopped else self._passed(self._stream.step(id_))

    def finish(self) -> str:
        text, self._held = "" if self.stopped else self._passed(self._stream.finish()) + self._held, ""
        return text

    def _passed(self, new: str) -> str:
        text = self._held + new
        if found := self._stops.search(text):
            self.stopped, self._held = True, ""
            return text[: found.start()]
        end = next(at for at in range(max(len(text) - self._longest, 0), len(text) + 1) if text[at:] in self._starts)
        self._held = text[end:]
        return text[:end]


def _as_number(id_: Any) -> Any:
    """Take the number out of a tensor or an array that holds just one."""
    listed = id_.tolist() if hasattr(id_, "tolist") else id_
    while isinstance(listed, list) and len(listed) == 1:
        listed = listed[0]
    if isinstance(listed, list):
        raise InputError(f"step takes one id, and was given {len(listed):,}; call it for each of them")
    return listed
