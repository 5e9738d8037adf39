"""tokenizer.json's decoders are steps from tokens to tokens, whose last result is joined."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from tokcli.engine.pipeline.decoder_steps import (
    CLEANUPS,
    REPLACE_EACH_BYTE,
    ByteFallback,
    ByteLevel,
    Ctc,
    DecoderStep,
    Fuse,
    Respell,
    Spell,
    Verbatim,
    clean_up,
    literal_replacements,
)
from tokcli.engine.pipeline.pre_tokenizers import byte_level_settings, metaspace_settings
from tokcli.engine.pipeline.spec import Spec
from tokcli.engine.pipeline.steps import Piece, Replace, run_steps
from tokcli.engine.text.byte_alphabet import to_bytes
from tokcli.engine.text.pattern import Pattern
from tokcli.engine.text.pattern_syntax import TEXT_END, TEXT_START
from tokcli.engine.text.pattern_tree import Chars, Concat, Repeat
from tokcli.engine.text.unicode import CharSet

if TYPE_CHECKING:
    from tokcli.engine.pipeline.dialect import Denormalize

# A decoder from a SentencePiece model has that library's own rules under this key. They are neither saved nor hashed.
OWN_RULES = "tokcli_sentencepiece"

_BYTE_TOKEN_LENGTH = len("<0x00>")
_MOST_STRIPPED = 1 << 31  # No row is longer, and `re` takes no count that is much higher.


class Decoder:
    """Once a step has fused a row into one token, the later steps come down to replacements in its text."""

    def __init__(self, spec: Spec | None) -> None:
        with_spaces = Respell(
            lambda token, first, last: token if first else " " + token, list, " ", depends_on_first=True
        )
        self._steps: list[DecoderStep] = [with_spaces] if spec is None else _steps(spec)
        self.denormalizer: Denormalize | None = None
        if spec and (rules := spec.value.get(OWN_RULES)):
            from tokcli.engine.pipeline import dialect as own

            self._steps = own.own_steps(Spec(rules, spec.path_of(OWN_RULES)), self._steps)
            self.denormalizer = next((step for step in self._steps if isinstance(step, own.Denormalize)), None)
        for at, step in enumerate(self._steps):
            if isinstance(step, ByteFallback) and isinstance([*self._steps, Fuse()][at + 1], Fuse):
                self._steps[at] = ByteFallback(is_joined_next=True)
        fusing = (at + 1 for at, step in enumerate(self._steps) if isinstance(step, Fuse | ByteLevel))
        self._fused_at = next(fusing, len(self._steps))
        self._spells: list[Spell] = []
        self.depends_on_first = self.depends_on_last = False
        self._spelled_steps = self._take_apart()
        # This says whether `spell` gives the bytes of `decode_bytes`, token by token, so that a table can.
        self.is_tokenwise = self._spelled_steps == len(self._steps)
        # Its text is `decode_bytes` with U+FFFD as Python puts it in. ByteFallback has a rule of its own for that.
        self.replaces_as_python = self.is_tokenwise and isinstance([None, *self._steps][-1], ByteLevel)
        self.errors = REPLACE_EACH_BYTE if any(isinstance(step, ByteFallback) for step in self._steps) else "replace"

    def decode(self, tokens: list[str]) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""
        return self._run(tokens, keep_bytes=False)

    def decode_bytes(self, tokens: list[str], *, has_first: bool = True, has_last: bool = True) -> bytes:
        """Decode a row, or a piece of one that was cut where `is_safe_cut` allows."""
        if has_first and has_last:
            return to_bytes(self._run(tokens, keep_bytes=True))
        for step in self._steps[: self._fused_at]:
            tokens = step.apply(tokens, True, has_first, has_last)
        replacements = [step for steps in self._replacements for step in steps or ()]
        pieces = run_steps(for_piece(replacements, has_first, has_last), Piece("".join(tokens)))
        return b"".join(to_bytes(piece.text) for piece in pieces)

    def before_denormalizer(self, tokens: list[str]) -> bytes:
        """This is `decode_bytes` less its last step, the denormalizer, which a stream applies by itself."""
        for step in self._steps[:-1]:
            tokens = step.apply(tokens, True)
        return to_bytes("".join(tokens))

    def is_safe_cut(self, left: list[str], right: list[str]) -> bool:
        """Tell whether any row with these tokens side by side may be decoded in two pieces that meet between them."""
        from tokcli.engine.pipeline.safe_boundaries import through_replace

        for step in self._steps[: self._fused_at]:
            # With tokens on both sides, the row's first and last are sure to be in the pieces that are told so.
            if not (left and right and (sides := step.carry(left, right))):
                return False
            left, right = sides
        before, after = "".join(left), "".join(right)
        for step, replacements in zip(self._steps[self._fused_at :], self._replacements, strict=True):
            if replacements is None or (isinstance(step, ByteFallback) and len(before + after) <= _BYTE_TOKEN_LENGTH):
                return False
            for replacement in replacements:
                if (texts := through_replace(replacement, before, after, continues=True)) is None:
                    return False
                before, after = texts
        return True

    @cached_property
    def after_spelling(self) -> list[Replace] | None:
        """These replacements turn what `spell` gives for a row's tokens into `decode_bytes`. None says that none do."""
        if self._spelled_steps < self._fused_at:
            return None
        rest = self._steps[self._spelled_steps :]
        if any(isinstance(step, ByteFallback) or step.replacements() is None for step in rest):
            return None
        # An empty token between two runs of bytes keeps them from forming a character, which spelled text cannot show.
        spelled = self._steps[: self._fused_at]
        may_be_empty = any(isinstance(step, Respell) and not step.keeps_length for step in spelled)
        if rest and may_be_empty and any(isinstance(step, ByteFallback) for step in spelled):
            return None
        return [replacement for step in rest for replacement in step.replacements() or ()]

    def spell(self, token: str, first: bool, last: bool) -> bytes:
        for spell in self._spells:
            token = spell(token, first, last)
        return to_bytes(token)

    def spell_alone(self, token: str) -> bytes:
        """Spell a token in mid-text. Where tokens depend on one another, this is as near as one token can tell."""
        if self.is_tokenwise:
            return self.spell(token, False, False)
        filler = Verbatim("\ue000")
        return self.decode_bytes([filler, token, filler]).removeprefix(filler.encode()).removesuffix(filler.encode())

    def _run(self, tokens: list[str], *, keep_bytes: bool) -> str:
        for step in self._steps:
            tokens = step.apply(tokens, keep_bytes)
        return str("".join(tokens))

    @cached_property
    def _replacements(self) -> list[list[Replace] | None]:
        return [step.replacements() for step in self._steps[self._fused_at :]]

    def _take_apart(self) -> int:
        """Gather the rules of the first steps, as long as each token's text can be told alone, and count them."""
        grouped = fused = may_be_empty = False
        for at, step in enumerate(self._steps):
            if isinstance(step, Fuse):
                fused = True
            elif isinstance(step, ByteLevel | ByteFallback) and not grouped and not fused:
                self._spells.append(step.spell)
                grouped, fused = True, isinstance(step, ByteLevel)
            elif isinstance(step, Respell) and not grouped and not fused:
                self._spells.append(step.spell)
                self.depends_on_first |= step.depends_on_first
                self.depends_on_last |= step.depends_on_last
                may_be_empty |= not step.keeps_length
            elif isinstance(step, Respell) and step.strips_head and fused and not may_be_empty:
                self._spells.append(_on_first_token(step.rule))
                self.depends_on_first = may_be_empty = True
            else:
                return at
        return len(self._steps)


def for_piece(replacements: list[Replace], has_first: bool, has_last: bool) -> list[Replace]:
    """Leave out those that match only at an end of the row which the piece lacks."""
    return [
        step
        for step in replacements
        if (has_first or not step.pattern.matches_only_at_start) and (has_last or not step.pattern.matches_only_at_end)
    ]


def _on_first_token(rule: Spell) -> Spell:
    return lambda token, first, last: rule(token, first, last) if first else token


def _steps(spec: Spec) -> list[DecoderStep]:
    return spec.build(_BUILDERS, _TELLTALES)


def _bpe(spec: Spec) -> list[DecoderStep]:
    suffix = spec.get("suffix", str, "</w>")

    def end_word(token: str, first: bool, last: bool) -> str:
        return token.replace(suffix, "" if last else " ")

    return [Respell(end_word, lambda: literal_replacements((suffix, "")), depends_on_last=True)]


def _byte_level(spec: Spec) -> list[DecoderStep]:
    byte_level_settings(spec)
    return [ByteLevel()]


def _ctc(spec: Spec) -> list[DecoderStep]:
    pad_token, delimiter = spec.get("pad_token", str, "<pad>"), spec.get("word_delimiter_token", str, "|")
    return [Ctc(pad_token, delimiter, spec.get("cleanup", bool, True))]


def _metaspace(spec: Spec) -> list[DecoderStep]:
    marker, scheme, _ = metaspace_settings(spec)
    at_start = " " if scheme == "never" else ""

    def unmark(token: str, first: bool, last: bool) -> str:
        return token.replace(marker, at_start if first else " ")

    return [Respell(unmark, lambda: literal_replacements((marker, at_start)), depends_on_first=True)]


def _replace(spec: Spec) -> list[DecoderStep]:
    pattern, literal = spec.pattern()
    content = spec.get("content", str)

    def replace(token: str, first: bool, last: bool) -> str:
        if literal or not token:
            return token.replace(literal, content) if literal else token
        return Piece(token).edited((start, end, content) for start, end in pattern.spans(token)).text

    return [Respell(replace, lambda: [Replace(pattern, content)], keeps_length=bool(content))]


def _strip(spec: Spec) -> list[DecoderStep]:
    char, start, stop = spec.char("content", " "), spec.get("start", int, 0), spec.get("stop", int, 0)

    def strip(token: str, first: bool, last: bool) -> str:
        head, tail = len(token) - len(token.lstrip(char)), len(token) - len(token.rstrip(char))
        return token[min(start, head) : len(token) - min(stop, tail)]

    def on_whole_text() -> list[Replace]:
        head, tail = (Repeat(Chars(CharSet.of(char)), 1, min(count, _MOST_STRIPPED)) for count in (start, stop))
        ends = [Concat((TEXT_START, head))] * bool(start) + [Concat((tail, TEXT_END))] * bool(stop)
        return [Replace(Pattern(end), "") for end in ends]

    return [Respell(strip, on_whole_text, strips_head=start <= 1 and stop == 0 and char.isascii())]


def _wordpiece(spec: Spec) -> list[DecoderStep]:
    prefix, cleanup = spec.get("prefix", str, "##"), spec.get("cleanup", bool, True)

    def join(token: str, first: bool, last: bool) -> str:
        if not first:
            token = token[len(prefix) :] if token.startswith(prefix) else " " + token
        return clean_up(token) if cleanup else token

    return [Respell(join, lambda: literal_replacements(*CLEANUPS * cleanup), " ", depends_on_first=True)]


_BUILDERS: dict[str, Callable[[Spec], list[DecoderStep]]] = {
    "BPEDecoder": _bpe,
    "ByteFallback": lambda spec: [ByteFallback()],
    "ByteLevel": _byte_level,
    "CTC": _ctc,
    "Fuse": lambda spec: [Fuse()],
    "Metaspace": _metaspace,
    "Replace": _replace,
    "Sequence": lambda spec: [step for item in spec.children("decoders") for step in _steps(item)],
    "Strip": _strip,
    "WordPiece": _wordpiece,
}
_TELLTALES = {
    "suffix": "BPEDecoder",
    "prefix": "WordPiece",
    "replacement": "Metaspace",
    "pad_token": "CTC",
    "decoders": "Sequence",
    "pattern": "Replace",
    "start": "Strip",
}
