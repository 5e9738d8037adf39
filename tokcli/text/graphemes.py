"""Extended grapheme clusters (UAX #29), which the Precompiled normalizer works on."""

from collections.abc import Iterator
from functools import cache

from tokcli.text import unicode
from tokcli.text.charset import CharSet
from tokcli.text.pattern import Pattern
from tokcli.text.pattern_tree import Chars, Concat, Either, Repeat, Tree


def graphemes(text: str) -> Iterator[tuple[int, int]]:
    return _grapheme().spans(text)


def joiners() -> CharSet:
    """Characters that may belong to the grapheme before them."""
    return unicode.chars("grapheme_extend") | unicode.VOWEL_JAMO | unicode.TRAILING_JAMO | unicode.REGIONAL_INDICATORS


def leaders() -> CharSet:
    """Characters that may draw the next character that is not a joiner into their grapheme."""
    linking = unicode.chars("grapheme_prepend") | unicode.chars("grapheme_linker")
    return linking | unicode.ZERO_WIDTH_JOINER | unicode.LEADING_JAMO | CharSet.of("\r")


@cache
def _grapheme() -> Pattern:
    def named(name: str) -> Chars:
        return Chars(unicode.chars(f"grapheme_{name}"))

    def sequence(*items: Tree) -> Concat:
        return Concat(items)

    def any_number(item: Tree) -> Repeat:
        return Repeat(item, 0, None)

    leading, vowel, trailing = Chars(unicode.LEADING_JAMO), Chars(unicode.VOWEL_JAMO), Chars(unicode.TRAILING_JAMO)
    open_syllables = unicode.open_syllables()
    vowels = sequence(Chars(open_syllables | unicode.VOWEL_JAMO), any_number(vowel))
    nucleus = Either((vowels, Chars(unicode.SYLLABLES - open_syllables)))
    pictograph, consonant, linker = named("pictograph"), named("consonant"), named("linker")
    emoji_link = sequence(any_number(named("pictograph_extend")), Chars(unicode.ZERO_WIDTH_JOINER), pictograph)
    filler = named("conjunct_extend")
    conjunct_link = sequence(any_number(Chars(filler.chars - linker.chars)), linker, any_number(filler), consonant)
    core = (
        sequence(any_number(leading), nucleus, any_number(trailing)),
        Repeat(leading, 1, None),
        Repeat(trailing, 1, None),
        Repeat(Chars(unicode.REGIONAL_INDICATORS), 2, 2),
        sequence(pictograph, any_number(emoji_link)),
        sequence(consonant, any_number(conjunct_link)),
        Chars(~named("control").chars),
    )
    line_end = sequence(Chars(CharSet.of("\r")), Chars(CharSet.of("\n")))
    cluster = sequence(any_number(named("prepend")), Either(core), any_number(named("extend")))
    return Pattern(Either((line_end, named("control"), cluster)))
