"""Seeded strings made of what tokenizers tend to get wrong."""

import random

FRAGMENTS = [
    *"aaabbceAB  \n\t.,-'0127",
    *["ab", "the", " the", "The", "'s", "'S", "'ſ", "'ll", "'r", "n't", "1234567", "-------", "xxx", "##", "_"],
    *["  ", "    ", "\r\n", "\r", "\n\n", " \n ", "\x0b", "\x0c", "\x1c", "\x85", "\xa0", "\u2028", "\u3000", "▁"],
    *["\0", "\x01", "\x7f", "\xad", "\u200b", "\u200c", "\u200d", "\ufeff", "\ufffd", "\ue000", "\U0010ffff"],
    *["é", "e\u0301", "\u0301", "\u0323", "\u0334", "Å", "İ", "ß", "ΟΔΟΣ", "ﬁ", "²", "Ⅷ", "½", "㋿", "¨", "…", "™"],
    *["Ａ", "ｶﾞ", "猫", "中文", "ー", "かな", "カ", "。", "한", "\u1112\u1161\u11ab", "\u11ab", "\U0002b820"],
    *["क्षि", "क़", "\u094d", "ড়", "ো", "กำ", "مَّ", "\u0600", "привет", "Й", "€", "$", "©", "Ġ"],
    *["🥰", "👩‍🔬", "🇫🇷", "☀️", "\U0001fae8", "\U00011f00", "\U0001e5ee", "\U000105c9"],
    *["<s>", "</s>", "<unk>", "<mask>", "[MASK]", "[CLS]", "<|endoftext|>", "<|im_start|>", "<0x41>", "</w>", "<"],
]


def hard_string(rng, fragments=FRAGMENTS, longest=12):
    return "".join(rng.choices(fragments, k=rng.randint(0, longest)))


def hard_strings(count, seed=0):
    rng = random.Random(seed)
    strings = [hard_string(rng) for _ in range(count)]
    # Code points from all over, since each oracle has its own idea of Unicode.
    for _ in range(count // 10):
        points = (rng.randrange(rng.choice([0x800, 0xD800, 0x20000])) for _ in range(12))
        strings.append("".join(chr(point) for point in points if not 0xD800 <= point <= 0xDFFF))
    return strings
