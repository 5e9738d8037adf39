r"""Anchors, `\b`, `\R` and `\X`, spelled out as trees that match as Oniguruma does."""

from functools import cache

from tokcli.text import unicode
from tokcli.text.charset import EVERYTHING, NOTHING, CharSet
from tokcli.text.pattern_tree import Atomic, Chars, Concat, Either, Look, Repeat, Tree

NEWLINE = CharSet.of("\n")
TEXT_START = Look(Chars(EVERYTHING), behind=True, negated=True)
TEXT_END = Look(Chars(EVERYTHING), negated=True)
LINE_START = Either((TEXT_START, Concat((Look(Chars(NEWLINE), behind=True), Look(Chars(EVERYTHING))))))
LINE_END = Look(Chars(~NEWLINE), negated=True)
LAST_LINE_END = Look(Concat((Repeat(Chars(NEWLINE), 0, 1), TEXT_END)))

_RETURN = CharSet.of("\r")
LINE_BREAK = Atomic(
    Either((Concat((Chars(_RETURN), Chars(NEWLINE))), Chars(CharSet.of("\n\v\f\r\x85\u2028\u2029")))),
)


def word_boundary(*, negated: bool) -> Tree:
    word = Chars(unicode.pattern_class(r"\w") or NOTHING)
    after_word = Concat((Look(word, behind=True), Look(word, negated=not negated)))
    after_other = Concat((Look(word, behind=True, negated=True), Look(word, negated=negated)))
    return Either((after_word, after_other))


@cache
def grapheme() -> Tree:
    """Match one character, and each after it that UAX #29 binds to those before.

    The rules look behind because a match may begin inside a cluster. Oniguruma has no rule for Indic conjuncts.
    """

    def binds(before: Tree, after: CharSet) -> Tree:
        return Concat((Look(Chars(after)), Look(before, behind=True)))

    def named(name: str) -> CharSet:
        return unicode.chars(f"pattern_grapheme_{name}")

    leading, vowel, trailing = unicode.LEADING_JAMO, unicode.VOWEL_JAMO, unicode.TRAILING_JAMO
    syllables, open_syllables = unicode.SYLLABLES, unicode.open_syllables()
    plain, pictograph = ~unicode.chars("grapheme_control"), unicode.chars("grapheme_pictograph")
    emoji = Chars(pictograph), Repeat(Chars(named("pictograph_extend")), 0, None), Chars(unicode.ZERO_WIDTH_JOINER)
    indicator = Chars(unicode.REGIONAL_INDICATORS)
    half_a_flag = Look(indicator, behind=True, negated=True), Repeat(Repeat(indicator, 2, 2), 0, None), indicator
    rules = (
        binds(Chars(plain), named("extend")),
        binds(Chars(_RETURN), NEWLINE),
        binds(Chars(named("prepend")), plain),
        binds(Chars(leading), leading | vowel | syllables),
        binds(Chars(open_syllables | vowel), vowel),
        binds(Chars(syllables | vowel | trailing), trailing),
        binds(Concat(emoji), pictograph),
        binds(Concat(half_a_flag), indicator.chars),
    )
    return Atomic(Concat((Chars(EVERYTHING), Repeat(Concat((Either(rules), Chars(EVERYTHING))), 0, None))))
