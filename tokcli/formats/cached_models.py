"""BPE models from the cache of tables. Such a model encodes without ever making its vocabulary into a dict."""

import struct
from array import array
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import orjson

from tokcli.engine.kernels.backend import native
from tokcli.engine.models.bpe import Bpe
from tokcli.storage import table_cache

_LEAST_BYTES = 1 << 18  # A smaller file is parsed as fast as an entry is found.
_SIZES = struct.Struct("=3Q")  # of the header, the ids and the merges, which the tokens follow
_SEPARATOR = "\0"
_MARKS = "<["  # Special tokens begin with these. They and single characters are what a pipeline looks up at its start.
_SETTINGS = ("unk_token", "prefix", "suffix", "fuse_unk", "byte_fallback", "ignore_merges", "dropout")


class CachedBpe(Bpe):
    """A copy or a pickle of it is a plain Bpe, which has nothing to do with the cache."""

    def __init__(self, key: bytes, entry: memoryview, added: dict[str, int] | None = None) -> None:
        header_size, ids_size, merges_size = _SIZES.unpack_from(entry)
        merges_at = (ids_at := _SIZES.size + header_size) + ids_size
        header, merge_ids = orjson.loads(entry[_SIZES.size : ids_at]), array("I")
        merge_ids.frombytes(entry[merges_at : merges_at + merges_size])
        super().__init__({}, merge_ids, **header["settings"])
        del self.vocab  # The property below now makes it.
        self._key, self._entry, self._added = key, entry, added or {}
        self._ids, self._tokens = entry[ids_at:merges_at], entry[merges_at + merges_size :]
        self._known: dict[str, int] = header["known"] | self._added
        self._size: int = ids_size // 4 + len(self._added)
        self._largest_id: int = max(header["largest_id"], *self._added.values(), 0)
        self.note: str = header["note"]

    @cached_property
    def vocab(self) -> dict[str, int]:  # type: ignore[override]
        vocab = dict(zip(str(self._tokens, "utf-8").split(_SEPARATOR), self._ids.cast("I").tolist(), strict=True))
        vocab.update(self._added)
        return vocab

    @property
    def size(self) -> int:
        return self._size

    @property
    def largest_id(self) -> int:
        return self._largest_id

    def id_of(self, token: str) -> int | None:
        return (self._known if len(token) == 1 or token[:1] in _MARKS else self.vocab).get(token)

    def short_pieces(self, longest: int) -> dict[str, int]:
        return self._known if longest == 1 else self.vocab

    def with_tokens(self, tokens: dict[str, int]) -> Self:
        if any(self.id_of(token) is not None for token in tokens):
            return super().with_tokens(tokens)
        grown = type(self)(table_cache.key_of(self._key, orjson.dumps(tokens)), self._entry, self._added | tokens)
        if "vocab" in vars(self):  # A copy is far quicker than making the dict again.
            grown.vocab = self.vocab | tokens
        return grown

    def derived(self, name: bytes, make: Callable[[], bytes]) -> bytes | memoryview:
        return table_cache.cached(table_cache.key_of(self._key, name), make)

    def __reduce__(self) -> tuple[Any, ...]:
        plain = Bpe(self.vocab, self.merge_ids, **{name: getattr(self, name) for name in _SETTINGS})
        return Bpe, (plain.vocab, plain.merge_ids), vars(plain)


class ModelCache:
    """The place in the cache for the model of one file, with a note that its reader keeps beside it."""

    def __init__(self, format_: str, data: bytes) -> None:
        is_used = len(data) >= _LEAST_BYTES and table_cache.is_on()
        self._key = table_cache.key_of(format_.encode(), data) if is_used else None

    def find(self) -> CachedBpe | None:
        entry = self._key and table_cache.find(self._key)
        return CachedBpe(self._key, entry) if self._key and entry else None

    def keep(self, model: Bpe, note: str = "") -> Bpe:
        """Return the same model, as one whose compiled tables are cached too."""
        if not self._key or (tokens := _SEPARATOR.join(model.vocab)).count(_SEPARATOR) != model.size - 1:
            return model
        header = {
            "settings": {name: getattr(model, name) for name in _SETTINGS},
            "known": native.short_tokens(model.vocab, 1, _MARKS),
            "largest_id": model.largest_id,
            "note": note,
        }
        parts = orjson.dumps(header), array("I", model.vocab.values()).tobytes(), model.merge_ids.tobytes()
        table_cache.keep(self._key, entry := b"".join((_SIZES.pack(*map(len, parts)), *parts, tokens.encode())))
        kept = CachedBpe(self._key, memoryview(entry))
        kept.vocab = model.vocab
        return kept
