"""Write tokcli/text/unicode_tables.json by asking tokenizers 0.23.3 about every code point.

usage: generate_unicode_tables.py [--check]

Each of that library's dependencies carries its own version of Unicode, and models were trained on
the mixture, so the library itself is the only exact source.
"""

import json
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import regex
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

from tokcli.engine.text.unicode import CODE_POINTS, TABLES_PATH, CharSet

ALL = "".join(chr(point) for point in range(CODE_POINTS) if not 0xD800 <= point <= 0xDFFF)
POSIX = ["alnum", "alpha", "ascii", "blank", "cntrl", "digit", "graph"]
POSIX += ["lower", "print", "punct", "space", "upper", "word", "xdigit"]
BINARY = ["any", "assigned", "alphabetic", "uppercase", "lowercase", "whitespace", "ideographic", "math"]
BINARY += ["emoji", "emojipresentation", "emojimodifier", "emojimodifierbase", "emojicomponent"]
BINARY += ["extendedpictographic", "regionalindicator", "unifiedideograph", "dash", "diacritic"]


def hexadecimal(chars: Iterable[str] | CharSet) -> str:
    edges = (chars if isinstance(chars, CharSet) else CharSet.of(chars)).edges
    return " ".join(f"{edge:x}" for edge in edges)


def matching(pattern: str) -> CharSet:
    marked = normalizers.Replace(Regex(f"(?<!{pattern})(?={pattern})|(?<={pattern})(?!{pattern})"), "\0\0")
    # NUL marks each edge, so it is asked about apart.
    runs = marked.normalize_str(ALL[1:]).split("\0\0")[1::2]
    found = CharSet.of_ranges((ord(run[0]), ord(run[-1])) for run in runs if run)
    if not normalizers.Replace(Regex(pattern), "").normalize_str("\0"):
        found |= CharSet.of("\0")
    return found - CharSet((0xD800, 0xE000))


def pattern_classes() -> tuple[dict[str, str], dict[str, str]]:
    """Classes by their shortest name, and the other names of each."""
    spellings = {name: name for name in (r"\w", r"[\w]", r"\d", r"\s")}
    spellings |= {f"[:{name}:]": f"[[:{name}:]]" for name in POSIX}
    spellings |= {name: rf"\p{{{name}}}" for name in BINARY + POSIX if name != "word"}
    classes = {name: hexadecimal(matching(pattern)) for name, pattern in spellings.items()}
    aliases = {}
    for family in ("GC", "SCRIPT"):  # `regex` supplies only the names to try
        names_of_value: dict[int, list[str]] = {}
        for name, value in regex._regex.get_properties()[family][1].items():
            if is_accepted(name):
                names_of_value.setdefault(value, []).append(name.lower())
        for names in names_of_value.values():
            first, *others = sorted(set(names) - set(spellings), key=lambda name: (len(name), name)) or [""]
            if first:
                classes[first] = hexadecimal(matching(rf"\p{{{first}}}"))
                aliases |= dict.fromkeys(others, first)
    return classes, aliases


def is_accepted(name: str) -> bool:
    try:
        Regex(rf"\p{{{name}}}")
    except Exception:
        return False
    return True


def changes(normalizer: normalizers.Normalizer, template: str = "{}") -> dict[str, str]:
    """Each character that makes the normalizer change the template, with the result."""
    results = ((char, normalizer.normalize_str(template.format(char))) for char in ALL)
    return {char: result for char, result in results if result != template.format(char)}


def splitting(pre_tokenizer: pre_tokenizers.PreTokenizer, template: str, words: int) -> list[str]:
    """The characters with which the template gives that many words."""
    return [char for char in ALL if len(pre_tokenizer.pre_tokenize_str(template.format(char))) == words]


def component_sets() -> dict[str, Iterable[str]]:
    def bert(clean_text: bool = False, chinese: bool = False, accents: bool = False) -> dict[str, str]:
        return changes(normalizers.BertNormalizer(clean_text, chinese, accents, lowercase=False))

    decomposing = changes(normalizers.NFD())
    return {
        "white_space": changes(normalizers.Strip()),
        "word": splitting(pre_tokenizers.Whitespace(), "a{}a", 1),
        "numeric": splitting(pre_tokenizers.Digits(), "a{}a", 3),
        "punctuation": splitting(pre_tokenizers.Punctuation(), "a{}a", 3),
        "mark": changes(normalizers.StripAccents()),
        "bert_control": [char for char, result in bert(clean_text=True).items() if not result],
        "bert_chinese": bert(chinese=True),
        "bert_accent": [char for char in bert(accents=True) if char not in decomposing],
    }


def normal_form_sets() -> dict[str, Iterable[str]]:
    changed = {form: changes(getattr(normalizers, form)()) for form in ("NFC", "NFD", "NFKC", "NFKD")}
    # U+0334 has the lowest combining class and U+0345 the highest, so every mark moves past one of them.
    marks = {*changes(normalizers.NFD(), "{}\u0334"), *changes(normalizers.NFD(), "\u0345{}")}
    marks -= set(changed["NFD"])
    composing = {char for parts in changed["NFD"].values() for char in parts[1:]}
    sets: dict[str, Iterable[str]] = {"normalizable": marks.union(changed["NFKD"], *changed["NFKD"].values())}
    for form, changing in changed.items():
        joiners = marks | composing if form.endswith("C") else marks
        parts_of = changed[form[:-1] + "D"]
        sets[f"{form}_changes"] = changing
        sets[f"{form}_joiners"] = joiners | {char for char, parts in parts_of.items() if parts[0] in joiners}
    return sets


def grapheme_counter() -> Callable[[str], int]:
    """Counts a grapheme under six bytes as one, and each character of a longer one.

    It is a Precompiled normalizer whose keys are all single bytes, each replaced by "x".
    """
    units = [0] * 1024
    units[0] = 256 << 10
    for byte in range(1, 256):
        units[256 ^ byte] = ((256 ^ byte ^ 512) << 10) | (1 << 8) | byte
    units[512] = 1 << 31
    normalizer = normalizers.Precompiled(struct.pack("<1025I", 4096, *units) + b"x\0")
    return lambda text: len(normalizer.normalize_str(text))


def grapheme_sets() -> dict[str, Iterable[str]]:
    count = grapheme_counter()

    def joining(chars: Iterable[str], before: str, last: str) -> list[str]:
        """Those with which `last` and an accent after it do not make a grapheme of their own."""
        accented = last + "\u0301"
        return [c for c in chars if count(before.format(c) + accented) != count(before.format(c)) + 1]

    extending = [char for char in ALL[1:] if count("a" + char) == 1]
    prepended = [char for char in ALL[1:] if count(char + "a") == 1]
    plain = sorted(set(ALL[1:]) - {*extending, *prepended})
    return {
        "grapheme_extend": extending,
        "grapheme_prepend": prepended,
        # After two prepended marks, a control stands apart (two), and all else joins (one or three).
        "grapheme_control": ["\0", *(char for char in plain if count("\u0600\u0600" + char) == 2)],
        "grapheme_pictograph": joining(plain, "{}\u200d", "©"),
        "grapheme_pictograph_extend": joining(extending, "©{}\u200d", "©"),
        "grapheme_consonant": joining(plain, "{}\u094d", "क"),
        "grapheme_linker": joining(extending, "क{}", "क"),
        "grapheme_conjunct_extend": joining(extending, "क\u094d{}", "क"),
    }


def pattern_grapheme_sets() -> dict[str, Iterable[str]]:
    r"""Oniguruma's `\X` has an older version of these than the Precompiled normalizer."""
    marker = normalizers.Replace(Regex(r"(?!\x00)\X"), "x")

    def making_one(template: str) -> list[str]:
        # NUL is a control, so no grapheme runs on from one sample to the next.
        results = marker.normalize_str("\0".join(map(template.format, ALL[1:]))).split("\0")
        return [char for char, result in zip(ALL[1:], results, strict=True) if result == "x"]

    return {
        "pattern_grapheme_extend": making_one("a{}"),
        "pattern_grapheme_prepend": making_one("{}a"),
        "pattern_grapheme_pictograph_extend": making_one("©{}\u200d©"),
    }


def scripts() -> Iterator[str]:
    split = pre_tokenizers.UnicodeScripts()
    known = "".join(splitting(split, "{}", 1))
    groups: list[str] = []
    for run, _ in split.pre_tokenize_str(known):
        same = [i for i, group in enumerate(groups) if len(split.pre_tokenize_str(group[0] + run[0])) == 1]
        if same:
            groups[same[0]] += run
        else:
            groups.append(run)
    return map(hexadecimal, groups)


def case_tables() -> dict[str, str]:
    lowercase = changes(normalizers.Lowercase())
    cased = "".join(matching(r"\p{Cased}"))
    groups = set()
    for char in cased:
        kept = pre_tokenizers.Split(Regex(f"(?i:{char})"), "removed", invert=True).pre_tokenize_str(cased)
        groups.add("".join(match for match, _ in kept if len(match) == 1))
    return {
        "lowercase": " ".join(char + lower for char, lower in lowercase.items()),
        "case_groups": " ".join(sorted(group for group in groups if len(group) > 1)),
        # Unicode's stability policy fixes the folding of assigned characters, so Python's will do.
        "long_case_folds": " ".join(char + char.casefold() for char in cased if len(char.casefold()) > 1),
    }


def main() -> None:
    if tokenizers.__version__ != "0.23.3":
        sys.exit(f"tokenizers 0.23.3 is needed, not {tokenizers.__version__}")
    classes, aliases = pattern_classes()
    sets = component_sets() | normal_form_sets() | grapheme_sets() | pattern_grapheme_sets()
    tables = {
        "source": "Generated by scripts/generate_unicode_tables.py; derived from the Unicode Character Database",
        "classes": classes,
        "class_aliases": aliases,
        "sets": {name: hexadecimal(chars) for name, chars in sets.items()},
        "scripts": list(scripts()),
        **case_tables(),
    }
    text = json.dumps(tables, ensure_ascii=False, indent=0, sort_keys=True) + "\n"
    if "--check" not in sys.argv:
        Path(TABLES_PATH).write_text(text, encoding="utf-8")
    elif Path(TABLES_PATH).read_text(encoding="utf-8") != text:
        sys.exit(f"{TABLES_PATH} differs from what tokenizers gives; run this script without --check")


if __name__ == "__main__":
    main()
