"""Texts on which two tokenizers that look the same tend to differ."""

import random
from collections.abc import Iterable

SENTENCES = (
    "",
    "Hello, world! It's 2024-02-29; we'll see 1234567 (or 3.14159e-10) of THEM, won't we?",
    "  two leading spaces, a\ttab,  double  gaps and a trailing one ",
    "def f(x):\n    if x:\r\n\t\treturn {'a': [1, 2]}  # no\n\n\n  \n x/=2;//\n/",
    "Ça coûte 5 €, naïve Straße, ΟΔΟΣ, İstanbul, приветМир, DÉJÀ VU, e\u0301te\u0301",
    "日本語のテキスト、中文文本。한국어 \u1112\u1161\u11ab ｶﾞ Ａ１ ﬁ ² Ⅷ ½ …",
    "مَرحَبًا بالعالم שָׁלוֹם नमस्ते क्षि สวัสดี ١٢٣٤",
    "🥰 👩‍🔬 🇫🇷 ☀️ \U0001fae8 \U0010ffff \ue000 \ufffd",
    "a\xa0b\u2009c\u3000d\u2028e\x85f\x0bg\x0ch\u200bi\ufeffj\xadk\x00l\x01m\x7fn\x1co",
    "▁ ▁a Ġ Ġa ## ##a a</w> a@@ b <0x41> # #version",
    "-" * 37 + " " + "=" * 70 + " " * 40 + "a" * 130 + "." * 9 + "\n" * 7,
)
_FRAGMENTS = (
    *("a", "b", "e", "A", "the", " the", "The", "'s", "'S", "'ll", "n't", "0", "12", "345", "x", "xxx"),
    *(" ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\r", "\t", " \n", "\xa0", "\u3000", "\u200d"),
    *(".", ",", "-", "--", "_", "/", "!", '"', "'", "(", "<", "$", "+", "`", "€", "。", "▁"),
    *("é", "É", "\u0301", "ß", "я", "Я", "猫", "中文", "か", "한", "क", "ि", "٣", "²", "🥰"),
)


def sample_strings(added_tokens: Iterable[str] = ()) -> list[str]:
    """Return strings that are hard to tokenize. They are the same on every call. Added tokens stand in each kind of
    place that their flags are about.
    """
    rng = random.Random(0)
    texts = [*SENTENCES, *("".join(rng.choices(_FRAGMENTS, k=rng.randint(1, 8))) for _ in range(3000))]
    points = (*range(0x3400), *range(0x3400, 0xD800, 61), *range(0xF900, 0x10000), *range(0x10000, 0x20000, 37))
    texts += [f"a{chr(point)}b {chr(point)}" for point in points]
    texts += [char * count for char in " \n\t-.0a" for count in range(1, 35)]
    return texts + [form.format(token) for token in added_tokens for form in ("{}", "a{}b", "a {} b", "{0}\n{0}")]
