"""What SentencePiece does in decoding that tokenizer.json has no spelling for."""

import binascii
import struct

from tokcli.errors import TokenizerError
from tokcli.pipeline.charsmap import Charsmap, LongestKeys
from tokcli.pipeline.decoder_steps import ByteFallback, DecoderStep, Fuse, Respell, Verbatim
from tokcli.pipeline.spec import Spec

_MARKER = "▁"


def own_steps(rules: Spec, steps: list[DecoderStep]) -> list[DecoderStep]:
    """Return the steps that run in place of HF's `steps`."""
    if unk_token := rules.optional("unk_token", str):
        unmark = _Unmark(unk_token, rules.get("unk_surface", str), rules.get("strips_prefix", bool))
        steps = [unmark, *(step for step in steps if isinstance(step, ByteFallback | Fuse))]
    encoded = rules.get("denormalizer", str, "")
    return [*steps, Denormalize(encoded)] if encoded else steps


class _Unmark(Respell):
    """Only a marker counts as the prefix, so the space that begins the unknown token's text stays."""

    def __init__(self, unk_token: str, unk_surface: str, strips_prefix: bool) -> None:
        def unmark(token: str, first: bool, last: bool) -> str:
            return (token.removeprefix(_MARKER) if first and strips_prefix else token).replace(_MARKER, " ")

        super().__init__(unmark, list, depends_on_first=strips_prefix)
        self._unk_token, self._unk_surface = unk_token, Verbatim(unk_surface)

    def spell(self, token: str, first: bool, last: bool) -> str:
        return self._unk_surface if token == self._unk_token else super().spell(token, first, last)


class Denormalize(DecoderStep):
    """Rewrites a row's text by the model's denormalization rules."""

    def __init__(self, encoded: str) -> None:
        try:
            self._charsmap = Charsmap(binascii.a2b_base64(encoded))
        except (ValueError, struct.error):
            raise TokenizerError("the model's denormalization rules are damaged; download it again") from None
        self._keys = LongestKeys(self._charsmap, ())

    def apply(self, tokens: list[str], keep_bytes: bool, has_first: bool = True, has_last: bool = True) -> list[str]:
        return [self._keys.rewrite("".join(tokens))]

    def replacements(self) -> None:
        """The longest key wins at each place, which no order of replacements can say."""

    def settled(self, text: str) -> tuple[str, str]:
        """Return the result for the start of a text that may go on, and the rest, in which a key may yet end."""
        start = 0
        while start < len(text) and not self._starts_a_key(text[start:]):
            longest = self._keys.longest_key(text, start)
            start = longest[1] if longest else start + 1
        return self._keys.rewrite(text[:start]), text[start:]

    def _starts_a_key(self, text: str) -> bool:
        following = self._charsmap.next_characters(self._charsmap.root)
        for char in text:
            if char not in following:
                return False
            following = self._charsmap.next_characters(following[char][0])
        return bool(following)
