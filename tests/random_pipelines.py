"""Seeded, randomly assembled small tokenizers."""

import contextlib
import json
import random

import tokenizers
from hard_text import FRAGMENTS, hard_string

BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
PATTERNS = [
    r"\s+",
    r" {2,}",
    r"\p{L}+|\d",
    r"a*",
    r"ab|a",
    r"\s+$",
    r"^.",
    r"\b",
    r"[^\w\s]+",
    r"(?i:'s|e)",
    r"(?<=a)b",
]
PATTERNS += [r"\s+(?!\S)|\s+| ?\p{L}+", r"\p{N}{1,3}+", r"a+?b", r"[0-9][0-9][0-9]", r".{1,3}"]


UNUSUAL_FRAGMENTS = [*"aaabbé  \n1", "\r\n", "\u0301"]


def unusual_pattern(rng):
    """Make a pattern of the parts that no plain automaton has: lookaround, anchors, backreferences and the like."""
    opened, closed = [0], []

    def letter():
        return rng.choice(["a", "a", "b", "é", " ", r"\s", r"\w", r"\d", "[ab]", "[^a]", "."])

    def item(depth):
        kind = rng.random()
        if kind < 0.08:
            return rng.choice([r"\b", r"\b", r"\B", "^", "$", r"\A", r"\z", r"\Z"])
        if kind < 0.13:
            return f"(?<{rng.choice('=!')}{letter()}{rng.choice(['', '', '+', '{2}', letter(), '|' + letter() * 2])})"
        if kind < 0.28 and depth < 2:
            return f"(?{rng.choice('=!')}{options(depth + 1)})"
        if kind < 0.36 and depth < 2:
            opened[0] = number = opened[0] + 1
            atom = f"({letter()}{options(depth + 1)})"
            closed.append(number)
        elif kind < 0.42 and depth < 2:
            atom = f"(?{rng.choice('::>')}{letter()}{rng.choice(['', '?', '*'])}{options(depth + 1)})"
        elif kind < 0.55 and closed:
            atom = rf"\k<{rng.choice(closed)}>"
        else:
            atom = rng.choice([r"\R", r"\X"]) if kind > 0.98 else letter()
        return atom + rng.choice(["", "", "", "", "?", "*", "+", "{1,3}", "{2}", "+?", "*?", "++"])

    def options(depth):
        return "|".join("".join(item(depth) for _ in range(rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 1, 2])))

    while True:
        opened[0], closed[:] = 0, []
        source = options(0)
        # Oniguruma refuses some of these, such as a repeated group that has an anchor as an alternative.
        with contextlib.suppress(Exception):
            tokenizers.Regex(source)
            return source


def pattern(rng):
    literal = {"String": rng.choice([" ", "a", "ab", "▁", "\n", "e\u0301", "."])}
    return rng.choice([literal, {"Regex": rng.choice(PATTERNS)}])


def flags(rng, *names):
    return {name: rng.random() < 0.5 for name in names}


def metaspace(rng):
    scheme = rng.choice(["always", "first", "never"])
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, **flags(rng, "split")}


def byte_level(rng):
    return {"type": "ByteLevel", **flags(rng, "add_prefix_space", "trim_offsets", "use_regex")}


def normalizer(rng, charsmap):
    plain = ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "ByteLevel"]
    bert = flags(rng, "clean_text", "handle_chinese_chars", "lowercase")
    return rng.choice(
        [
            {"type": rng.choice(plain)},
            {"type": rng.choice(plain[:5])},
            {"type": "BertNormalizer", "strip_accents": rng.choice([None, True, False]), **bert},
            {"type": "Strip", **flags(rng, "strip_left", "strip_right")},
            {"type": "Prepend", "prepend": rng.choice(["▁", " ", "ab"])},
            {"type": "Replace", "pattern": pattern(rng), "content": rng.choice(["", " ", "▁", "bb"])},
            {"type": "Precompiled", "precompiled_charsmap": charsmap},
        ]
    )


def pre_tokenizer(rng):
    return rng.choice(
        [
            {"type": rng.choice(["Whitespace", "WhitespaceSplit", "BertPreTokenizer"])},
            {"type": "Split", "pattern": pattern(rng), "behavior": rng.choice(BEHAVIORS), **flags(rng, "invert")},
            {"type": "Split", "pattern": pattern(rng), "behavior": rng.choice(BEHAVIORS), **flags(rng, "invert")},
            {"type": "Punctuation", "behavior": rng.choice(BEHAVIORS)},
            {"type": "Digits", **flags(rng, "individual_digits")},
            {"type": "CharDelimiterSplit", "delimiter": rng.choice(" a-")},
            rng.choice([{"type": "FixedLength", "length": rng.randint(1, 5)}] * 3 + [{"type": "UnicodeScripts"}]),
            metaspace(rng),
            metaspace(rng),
            byte_level(rng),
        ]
    )


def post_processor(rng):
    def item(name, type_id):
        return {"Sequence" if name in "AB" else "SpecialToken": {"id": name, "type_id": type_id}}

    markers = {"sep": ["<unk>", 0], "cls": ["<unk>", 0]}
    template = {
        "type": "TemplateProcessing",
        "single": [item(name, rng.randint(0, 2)) for name in rng.choice(["xA", "Ax", "xAx", "A"])],
        "pair": [item(name, rng.randint(0, 2)) for name in rng.choice(["xAxB", "BxA", "AB"])],
        "special_tokens": {"x": {"id": "x", "ids": [0, 0], "tokens": ["<unk>", "<unk>"]}},
    }
    roberta = {"type": "RobertaProcessing", **markers, **flags(rng, "trim_offsets", "add_prefix_space")}
    chain = {"type": "Sequence", "processors": [byte_level(rng), template]}
    return rng.choice([None, template, roberta, chain, byte_level(rng), {"type": "BertProcessing", **markers}])


def decoder(rng):
    return rng.choice(
        [
            byte_level(rng),
            metaspace(rng),
            {"type": "WordPiece", "prefix": "##", **flags(rng, "cleanup")},
            {"type": "BPEDecoder", "suffix": "</w>"},
            {"type": "CTC", "pad_token": "<unk>", "word_delimiter_token": "a", **flags(rng, "cleanup")},
            {"type": "Replace", "pattern": pattern(rng), "content": rng.choice(["", " "])},
            {"type": "Strip", "content": rng.choice(" a"), "start": rng.randint(0, 2), "stop": 0},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
    )


def several(rng, make, key):
    items = [make(rng) for _ in range(rng.choice([0, 1, 1, 2, 3]))]
    return {"type": "Sequence", key: items} if len(items) > 1 else items[0] if items else None


def model(rng, words):
    """Its vocabulary comes from the words, with gaps so that the unknown paths are taken."""
    kind = rng.choice(["BPE", "BPE", "BPE", "WordPiece", "Unigram", "Unigram", "WordLevel"])
    byte_fallback = rng.random() < 0.4
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256) if byte_fallback and byte != 0xE7]
    chars = [char for char in sorted({*"".join(words), "a"}) if rng.random() < 0.9]
    parts = [word[start : start + rng.randint(2, 4)] for word in words[:60] for start in range(min(len(word), 4))]
    if kind == "BPE":
        return bpe(rng, words, chars, byte_tokens)
    tokens = list(dict.fromkeys(["<unk>", *byte_tokens, *chars, *parts]))
    if kind == "Unigram":
        vocab = [[token, rng.choice([-1.0, -2.0, -3.0, -rng.random() * 9])] for token in tokens]
        return {"type": kind, "unk_id": 0, "vocab": vocab, "byte_fallback": byte_fallback}
    tokens = dict.fromkeys([*tokens, *("##" + token for token in chars + parts[::2])])
    document = {"type": kind, "unk_token": "<unk>", "vocab": {token: id_ for id_, token in enumerate(tokens)}}
    limits = {"continuing_subword_prefix": "##", "max_input_chars_per_word": rng.choice([4, 100])}
    return document | limits if kind == "WordPiece" else document


def bpe(rng, words, chars, byte_tokens):
    prefix, suffix = rng.choice([("", ""), ("", ""), ("", ""), ("##", ""), ("", "</w>"), ("##", "</w>")])
    tokens = dict.fromkeys(
        ["<unk>", *byte_tokens, *(p + c + s for c in chars for p in ("", prefix) for s in ("", suffix))]
    )
    merges = []
    for word in filter(None, words[:60]):
        symbols = [word[0], *(prefix + char for char in word[1:])]
        symbols[-1] += suffix
        for _ in range(min(len(symbols) - 1, 3)):
            at = rng.randrange(len(symbols) - 1)
            if symbols[at] in tokens and symbols[at + 1] in tokens:
                merges.append(symbols[at : at + 2])
                symbols[at : at + 2] = [symbols[at] + symbols[at + 1][len(prefix) :]]
                tokens[symbols[at]] = None
    rng.shuffle(merges)
    return {
        "type": "BPE",
        "vocab": {token: id_ for id_, token in enumerate(tokens)},
        "merges": merges,
        "unk_token": rng.choice(["<unk>", "<unk>", None]),
        "continuing_subword_prefix": prefix or None,
        "end_of_word_suffix": suffix or None,
        "byte_fallback": bool(byte_tokens),
        "fuse_unk": rng.random() < 0.5,
        "ignore_merges": rng.random() < 0.2,
    }


def added_token(rng, content):
    options = {name: rng.random() < 0.3 for name in ("single_word", "lstrip", "rstrip", "normalized")}
    return {"content": content, **options, **flags(rng, "special")}


def random_tokenizer(seed, charsmap):
    """A tokenizer.json document, and a function that makes text for it."""
    rng = random.Random(seed)
    contents = rng.sample(["<s>", "</s>", "<mask>", "<s>a", "The", "ab", "中文", "'ll"], rng.randint(0, 3))
    fragments = [*rng.sample(FRAGMENTS, 14), *"ab  ", *contents]
    document = {
        "version": "1.0",
        "normalizer": several(rng, lambda rng: normalizer(rng, charsmap), "normalizers"),
        "pre_tokenizer": several(rng, pre_tokenizer, "pretokenizers"),
        "post_processor": post_processor(rng),
        "decoder": several(rng, decoder, "decoders"),
        "model": {"type": "WordLevel", "vocab": {"<unk>": 0}, "unk_token": "<unk>"},
    }
    for stage in (document["normalizer"] or {}).get("normalizers", [])[:-1]:
        # Text inserted before the first character makes HF's next normalizer crash or repeat it.
        if stage.get("pattern") in ({"Regex": "a*"}, {"Regex": r"\b"}):
            stage["content"] = ""
    splitter = tokenizers.Tokenizer.from_str(json.dumps(document))
    words = []
    for _ in range(25):
        text = normalized(splitter, hard_string(rng, fragments)) or ""
        try:
            words += (
                [word for word, _ in splitter.pre_tokenizer.pre_tokenize_str(text)]
                if splitter.pre_tokenizer
                else [text]
            )
        except BaseException as error:
            if not is_oracle_crash(error):
                raise
    document["model"] = model(rng, words)
    vocab = document["model"]["vocab"]
    ids = dict(vocab) if isinstance(vocab, dict) else {token: id_ for id_, (token, _) in enumerate(vocab)}
    document["added_tokens"] = [{"id": ids.setdefault(c, len(ids)), **added_token(rng, c)} for c in contents]
    spellings = {"", None}
    for token in document["added_tokens"]:  # neither library takes those that normalize to nothing or alike
        spelling = normalized(splitter, token["content"])
        token["normalized"] &= spelling not in spellings
        spellings.add(spelling)
    return document, lambda longest=12: hard_string(rng, fragments, longest)


def normalized(oracle, text):
    try:
        return oracle.normalizer.normalize_str(text) if oracle.normalizer else text
    except BaseException as error:
        if is_oracle_crash(error):
            return None
        raise


def is_oracle_crash(error):
    """tokenizers panics on some odd pipelines, such as one that inserts text at an empty match."""
    return type(error).__name__ == "PanicException"
