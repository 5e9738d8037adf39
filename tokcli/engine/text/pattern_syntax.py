"""A parser for Oniguruma's pattern syntax, which tokenizer.json uses.

It also reads the fancy-regex dialect of version 2.0 files, and respells it for Oniguruma.
Whatever could match differently from those engines is refused.
"""

import re
from functools import cache
from typing import NoReturn

from tokcli.core.errors import TokenizerError, quote
from tokcli.engine.text import unicode
from tokcli.engine.text.pattern_tree import (
    Atomic,
    Backreference,
    Chars,
    Concat,
    Either,
    Group,
    Look,
    Repeat,
    Tree,
    can_be_empty,
    char_sets,
)
from tokcli.engine.text.unicode import CODE_POINTS, EVERYTHING, NOTHING, CharSet

_NEWLINE = CharSet.of("\n")
TEXT_START = Look(Chars(EVERYTHING), behind=True, negated=True)
TEXT_END = Look(Chars(EVERYTHING), negated=True)
_LINE_START = Either((TEXT_START, Concat((Look(Chars(_NEWLINE), behind=True), Look(Chars(EVERYTHING))))))
LINE_END = Look(Chars(~_NEWLINE), negated=True)
_LAST_LINE_END = Look(Concat((Repeat(Chars(_NEWLINE), 0, 1), TEXT_END)))

_RETURN = CharSet.of("\r")
_LINE_BREAK = Atomic(
    Either((Concat((Chars(_RETURN), Chars(_NEWLINE))), Chars(CharSet.of("\n\v\f\r\x85\u2028\u2029")))),
)

MAX_LENGTH = 20_000
MAX_NESTING = 50
MAX_REPEAT = 100_000

_ANCHORS = {"A": TEXT_START, "z": TEXT_END, "Z": _LAST_LINE_END}
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "v": "\v", "a": "\a", "e": "\x1b"}
_COMMENT = r"\(\?#(?:[^)\\]|\\[\s\S])*\)"
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def _word_boundary(*, negated: bool) -> Tree:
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
        binds(Chars(_RETURN), _NEWLINE),
        binds(Chars(named("prepend")), plain),
        binds(Chars(leading), leading | vowel | syllables),
        binds(Chars(open_syllables | vowel), vowel),
        binds(Chars(syllables | vowel | trailing), trailing),
        binds(Concat(emoji), pictograph),
        binds(Concat(half_a_flag), indicator.chars),
    )
    return Atomic(Concat((Chars(EVERYTHING), Repeat(Concat((Either(rules), Chars(EVERYTHING))), 0, None))))


class Parser:
    """Parses the source of one pattern into a tree, and refuses what tokcli cannot match exactly."""

    def __init__(self, source: str, *, fancy: bool = False) -> None:
        self._source = source
        self._fancy = fancy
        self._referenced: set[int] = set()

    def parse(self) -> Tree:
        tree = self._read()
        # Only after one reading is it known which groups have to capture.
        return self._read() if self._referenced else tree

    def _read(self) -> Tree:
        self._at = self._depth = 0
        self._ignore_case = self._dot_matches_all = self._ignore_spaces = False
        self._respellings: list[tuple[int, int, str]] = []
        self._groups: list[tuple[str | None, Tree | None]] = []  # Each has its name, and its tree once it is closed.
        self._is_behind = False
        if len(self._source) > MAX_LENGTH:
            self._refuse(f"a length over the limit of {MAX_LENGTH:,}")
        tree = self._alternatives()
        if self._at < len(self._source):
            self._refuse("a ) that closes nothing")
        return tree

    def respell(self) -> str:
        """Return the same pattern in Oniguruma's syntax."""
        self.parse()
        source = self._source
        for start, end, text in sorted(self._respellings, reverse=True):
            source = source[:start] + text + source[end:]
        return source

    def _refuse(self, what: str) -> NoReturn:
        raise TokenizerError(
            f"the pattern {quote(self._source)} has {what} near character {self._at}, "
            "which tokcli cannot run exactly; rewrite the pattern without it"
        )

    def _take(self, text: str) -> bool:
        found = self._source.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _take_match(self, pattern: str) -> re.Match[str] | None:
        found = re.compile(pattern).match(self._source, self._at)
        if found:
            self._at = found.end()
        return found

    def _next(self) -> str:
        if self._at == len(self._source):
            self._refuse("an unfinished ending")
        self._at += 1
        return self._source[self._at - 1]

    def _respell_from(self, start: int, text: str) -> None:
        self._respellings.append((start, self._at, text))

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_NESTING:
            self._refuse(f"more than {MAX_NESTING} levels of nesting")

    def _alternatives(self) -> Tree:
        options = [self._sequence()]
        while self._take("|"):
            options.append(self._sequence())
        return options[0] if len(options) == 1 else Either(tuple(options))

    def _sequence(self) -> Tree:
        items: list[Tree] = []
        self._skip_comments()
        while self._at < len(self._source) and self._source[self._at] not in "|)":
            atom_start = self._at
            items.append(self._repeats(self._atom(), atom_start))
        if self._ignore_case:
            self._refuse_long_folds(items)
        return items[0] if len(items) == 1 else Concat(tuple(items))

    def _refuse_long_folds(self, items: list[Tree]) -> None:
        literals = "".join(
            chr(item.chars.edges[0]).casefold() if isinstance(item, Chars) and item.chars else " " for item in items
        )
        for char, letters in unicode.long_case_folds().items():
            if letters in literals:
                self._refuse(f"{letters!r} with case ignored (it would match {char!r} too)")

    def _repeats(self, item: Tree, start: int) -> Tree:
        depth = self._depth
        self._skip_comments()
        while found := self._take_match(r"[*+?]|\{(?=,?[0-9])([0-9]{0,9})(,?)([0-9]{0,9})\}"):
            self._descend()
            least, most = _COUNTS.get(found[0]) or self._interval(*found.groups())
            if self._fancy and most != 1 and can_be_empty(item):
                self._refuse("a repeat of something that may be empty")
            # To Oniguruma, x{2}? and x{1,3}+ are repeats of repeats.
            exact = found[0] not in _COUNTS and not found[2]
            if (self._fancy or not exact) and self._take("?"):
                item = Repeat(item, least, most, lazy=True)
                if exact:
                    self._respell_from(self._at - 1, "")
            elif (self._fancy or found[0] in _COUNTS) and self._take("+"):
                item = Atomic(Repeat(item, least, most))
                if found[0] not in _COUNTS:
                    self._respellings.append((start, start, "(?>"))
                    self._respell_from(self._at - 1, ")")
            else:
                item = Repeat(item, least, most)
            self._skip_comments()
        self._depth = depth
        return item

    def _skip_comments(self) -> None:
        if self._ignore_spaces:
            self._take_match(rf"(?:[ \t\n\r\f]|#.*|{_COMMENT})*")
        elif not self._fancy and self._source.startswith("(?#", self._at):
            self._take_match(f"(?:{_COMMENT})*")

    def _interval(self, first: str, comma: str, last: str) -> tuple[int, int | None]:
        least = int(first or 0)
        most = int(last) if last else None if comma else least
        if max(least, most or 0) > MAX_REPEAT or (most is not None and most < least):
            self._refuse("a repeat count out of range")
        return least, most

    def _atom(self) -> Tree:
        start = self._at
        char = self._next()
        if char == "(":
            return self._group()
        if char == "[":
            return Chars(self._bracket(outermost=True))
        if char == ".":
            return Chars(EVERYTHING if self._dot_matches_all else ~_NEWLINE)
        if char in "^$" and self._fancy:
            self._respell_from(start, r"\A" if char == "^" else r"\z")
            return TEXT_START if char == "^" else TEXT_END
        if char in "^$":
            return _LINE_START if char == "^" else LINE_END
        if char in _COUNTS:
            self._refuse(f"a {char} with nothing to repeat")
        if char != "\\":
            return Chars(self._with_other_cases(CharSet.of(char)))
        if anchor := self._take_match("[AzZ]" if not self._fancy else "[Az]"):
            return _ANCHORS[anchor[0]]
        if not self._fancy and (boundary := self._take_match("[bB]")):
            return _word_boundary(negated=boundary[0] == "B")
        if not self._fancy and self._source.startswith(("R", "X", "N", "O"), self._at):
            letter = self._next()
            if letter in "NO":
                return Chars(~_NEWLINE if letter == "N" else EVERYTHING)
            return _LINE_BREAK if letter == "R" else grapheme()
        if reference := self._take_match(r"([1-9][0-9]*)|k<(-?\w+)>|k'(-?\w+)'"):
            return self._backreference("".join(reference.groups("")))
        escaped = self._escape(bracketed=False)
        if isinstance(escaped, str):
            return Chars(self._with_other_cases(CharSet.of(escaped)))
        if self._add_cases(escaped) != escaped:
            self._refuse("a class of one case while case is ignored")
        return Chars(escaped)

    def _backreference(self, name: str) -> Tree:
        names = [known for known, _ in self._groups]
        if not re.fullmatch("-?[0-9]{1,9}", name):
            index = names.index(name) if names.count(name) == 1 else -1
        else:
            index = -1 if any(names) else int(name) - 1 if int(name) >= 0 else len(names) + int(name)
        group = self._groups[index][1] if 0 <= index < len(names) else None
        if group is None:
            self._refuse("a backreference that does not name one finished group")
        if self._ignore_case or self._is_behind:
            self._refuse("a backreference in a lookbehind or while case is ignored")
        self._referenced.add(index)
        return Backreference(index, frozenset(char_sets(group)), can_be_empty(group))

    def _group(self) -> Tree:
        self._descend()
        outer_flags = self._ignore_case, self._dot_matches_all, self._ignore_spaces, self._is_behind
        opening = self._take_match(r"\?(?:[=!>]|<[=!]|<\w+>|'\w+'|([a-z]*)(?:-([a-z]+))?([:)]))")
        if not opening and self._take("?"):
            self._refuse("an unusual kind of group")
        kind = opening[0] if opening else ""
        if opening and opening[3]:
            self._set_flags(opening)
        self._is_behind |= kind in ("?<=", "?<!")
        name = kind[2:-1] if len(kind) > 3 and kind[1] in "<'" else None
        index, captures = len(self._groups), not opening or name is not None
        if captures:
            self._groups.append((name, None))
        tree = self._alternatives()
        if captures and index in self._referenced and self._is_behind:
            self._refuse("a backreference to a group in a lookbehind")
        # A bare (?i) lasts to the end of the group around it, which takes its own closing bracket.
        if not kind.endswith(")") and not self._take(")"):
            self._refuse("a ( that is never closed")
        self._ignore_case, self._dot_matches_all, self._ignore_spaces, self._is_behind = outer_flags
        self._depth -= 1
        if captures:
            self._groups[index] = name, tree
            return Group(tree, index) if index in self._referenced else tree
        if kind in ("?=", "?!", "?<=", "?<!"):
            return Look(tree, behind="<" in kind, negated="!" in kind)
        return Atomic(tree) if kind == "?>" else tree

    def _set_flags(self, opening: re.Match[str]) -> None:
        dot_flag = "s" if self._fancy else "m"
        if self._fancy and opening[3] == ")" and opening.start() > 1:
            self._refuse("flags in mid-pattern")
        for flags, value in ((opening[1], True), (opening[2] or "", False)):
            for flag in flags:
                if flag == "i":
                    self._ignore_case = value
                elif flag == dot_flag:
                    self._dot_matches_all = value
                elif flag == "x" and not self._fancy:
                    self._ignore_spaces = value
                else:
                    self._refuse(f"the flag {flag}")
        self._respell_from(opening.start(), opening[0].replace(dot_flag, "m"))

    def _bracket(self, *, outermost: bool) -> CharSet:
        self._descend()
        negated = self._take("^")
        start = self._at
        ranges: list[tuple[int, int]] = []
        limit = EVERYTHING
        while self._at == start or not self._take("]"):
            if self._take("&&"):
                ranges, limit = [], limit & CharSet.of_ranges(ranges)
            elif self._fancy and self._take_match("--|~~|\\[:"):
                self._refuse("a set operation or a POSIX class")
            else:
                ranges += self._bracket_item().ranges()
        self._depth -= 1
        chars = CharSet.of_ranges(ranges)
        if limit is not EVERYTHING:
            chars &= limit
        if outermost:
            chars = self._add_cases(chars) if negated else self._with_other_cases(chars)
        return ~chars if negated else chars

    def _bracket_item(self) -> CharSet:
        if posix := self._take_match(r"\[:(\^?)([a-z]+):\]"):
            return self._named(f"[:{posix[2]}:]", negated=bool(posix[1]))
        if self._take("["):
            return self._bracket(outermost=False)
        first = self._bracket_char()
        if isinstance(first, CharSet):
            return first
        last = self._bracket_char() if self._take_match(r"-(?!\]|&&)") else first
        if isinstance(last, CharSet) or last < first:
            self._refuse("a broken range")
        return CharSet((ord(first), ord(last) + 1))

    def _bracket_char(self) -> str | CharSet:
        char = self._next()
        return self._escape(bracketed=True) if char == "\\" else char

    def _escape(self, *, bracketed: bool) -> str | CharSet:
        start = self._at - 1
        if self._source.startswith(("p{", "P{"), self._at) and (found := self._take_match(r"([pP])\{(\^?)([\w -]+)\}")):
            return self._named(found[3], negated=(found[1] == "P") != bool(found[2]))
        if self._source.startswith(("x", "u"), self._at):
            return self._code_point()
        char = self._next()
        if char in "wW" and self._fancy:
            self._respell_from(start, r"[\w\x{200C}\x{200D}]" if char == "w" else r"[^\w\x{200C}\x{200D}]")
            return unicode.chars("word") if char == "w" else ~unicode.chars("word")
        if char in "wWdDsShH":
            name = {"w": r"[\w]" if bracketed else r"\w", "h": "[:xdigit:]"}.get(char.lower(), "\\" + char)
            return self._named(name, negated=char.isupper())
        if char in _CONTROLS:
            return _CONTROLS[char]
        if (char.isascii() and char.isalnum()) or (self._fancy and char in "<>"):
            self._refuse(f"the escape \\{char}")
        return char

    def _code_point(self) -> str:
        found = self._take_match(r"(?i)x\{([0-9a-f]{1,8})\}|u([0-9a-f]{4})|x([0-7][0-9a-f])")
        point = int("".join(found.groups("")), 16) if found else CODE_POINTS
        if point >= CODE_POINTS or 0xD800 <= point <= 0xDFFF:
            self._refuse("an escape that is not a character")
        return chr(point)

    def _named(self, name: str, *, negated: bool) -> CharSet:
        chars = unicode.pattern_class(name)
        if chars is None:
            self._refuse(f"the class {quote(name)}")
        return ~chars if negated else chars

    def _add_cases(self, chars: CharSet) -> CharSet:
        return unicode.with_all_cases(chars) if self._ignore_case else chars

    def _with_other_cases(self, chars: CharSet) -> CharSet:
        if self._ignore_case and any(char in chars for char in unicode.long_case_folds()):
            self._refuse("a character such as ß while case is ignored")
        return self._add_cases(chars)
