"""Named recipes: the components and special tokens of well-known families of tokenizers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tokcli.core.errors import TokenizerError, flag
from tokcli.engine.pipeline.post_processors import Inserted, Item, Slot, template_of
from tokcli.engine.pipeline.spec import Json

# tiktoken writes \p{N}{1,3}+, which Oniguruma would read as any number of such groups.
GPT4_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
GPT4O_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
QWEN35_PATTERN = QWEN2_PATTERN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
TEKKEN_PATTERN = GPT4O_PATTERN.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace(r"\p{N}{1,3}", r"\p{N}")
# Kimi's is o200k's, but that Han characters form words of their own and a slash does not join punctuation.
KIMI_PATTERN = r"[\p{Han}]+|" + GPT4O_PATTERN.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"\n/]", r"\n]")
CLIP_PATTERN = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"

STRIP_PREFIX = {"type": "Strip", "content": " ", "start": 1, "stop": 0}

_END_OF_TEXT = "<|endoftext|>"


@dataclass(eq=False, repr=False)
class Preset:
    """All of a tokenizer but its vocabulary."""

    model: str
    components: Json
    specials: tuple[str, ...]
    roles: dict[str, str | None]
    wrap: str | None = None  # a key of _WRAPS
    model_options: Json = field(default_factory=dict)


def sequence(key: str, items: list[Json]) -> Json | None:
    return {"type": "Sequence", key: items} if len(items) > 1 else items[0] if items else None


def stages(component: Json | None, key: str) -> list[Json]:
    if component is None or component["type"] != "Sequence":
        return [] if component is None else [component]
    return [stage for item in component[key] for stage in stages(item, key)]


def byte_level(*, use_regex: bool = True, add_prefix_space: bool = False) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def split(pattern: str, behavior: str = "Isolated", *, invert: bool = False) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def replacing(kind: str, pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def metaspace(scheme: str, *, split: bool = True, marker: str = "▁") -> Json:
    return {"type": "Metaspace", "replacement": marker, "prepend_scheme": scheme, "split": split}


def split_before(marker: str) -> Json:
    return {"type": "Split", "pattern": {"String": marker}, "behavior": "MergedWithNext", "invert": False}


def unmarking(*, has_bytes: bool, strips_prefix: bool) -> Json:
    """Return the decoder for tokens in which ▁ stands for a space."""
    steps = [replacing("String", "▁", " "), *[{"type": "ByteFallback"}] * has_bytes, {"type": "Fuse"}]
    return {"type": "Sequence", "decoders": steps + [STRIP_PREFIX] * strips_prefix}


def bytes_split_by(pattern: str | None, normalizer: Json | None = None) -> Json:
    splits = [byte_level()] if pattern is None else [split(pattern), byte_level(use_regex=False)]
    return {
        "normalizer": normalizer,
        "pre_tokenizer": sequence("pretokenizers", splits),
        "decoder": byte_level(),
    }


def _bert(*, lowercase: bool) -> Preset:
    components = {
        "normalizer": {"type": "BertNormalizer", "lowercase": lowercase},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece"},
    }
    roles = {role: f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    return Preset("wordpiece", components, tuple(roles.values()), dict(roles), "bert")


_ANGLE_ROLES: dict[str, str | None] = {
    "unk": "<unk>",
    "bos": "<s>",
    "eos": "</s>",
    "pad": "<pad>",
    "mask": "<mask>",
}
_GPT_ROLES: dict[str, str | None] = {"bos": _END_OF_TEXT, "eos": _END_OF_TEXT}

_ANGLE_SPECIALS = ("<unk>", "<s>", "</s>", "<pad>", "<mask>")
MARK_SPACES = replacing("String", " ", "▁")
# Unlike Metaspace, this tells a text that starts with a space from one that does not.
_MARKED_SPACES = {
    "normalizer": sequence("normalizers", [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES]),
    "decoder": unmarking(has_bytes=False, strips_prefix=True),
}

PRESETS = {
    "gpt2": Preset("bpe", bytes_split_by(None), (_END_OF_TEXT,), _GPT_ROLES),
    "gpt4": Preset("bpe", bytes_split_by(GPT4_PATTERN), (_END_OF_TEXT,), _GPT_ROLES),
    "gpt4o": Preset("bpe", bytes_split_by(GPT4O_PATTERN), (_END_OF_TEXT,), _GPT_ROLES),
    "qwen2": Preset(
        "bpe",
        bytes_split_by(QWEN2_PATTERN, {"type": "NFC"}),
        (_END_OF_TEXT, "<|im_start|>", "<|im_end|>"),
        {"bos": None, "eos": _END_OF_TEXT, "pad": _END_OF_TEXT},
    ),
    "roberta": Preset(
        "bpe",
        bytes_split_by(None),
        ("<s>", "<pad>", "</s>", "<unk>", "<mask>"),
        _ANGLE_ROLES,
        "roberta",
    ),
    "clip": Preset(
        "bpe",
        {
            "normalizer": sequence(
                "normalizers", [{"type": "NFC"}, replacing("Regex", r"\s+", " "), {"type": "Lowercase"}]
            ),
            "pre_tokenizer": sequence("pretokenizers", [split(CLIP_PATTERN, "Removed", invert=True), byte_level()]),
            "decoder": sequence(
                "decoders", [byte_level(), replacing("String", "</w>", " "), replacing("Regex", r" \z", "")]
            ),
        },
        ("<|startoftext|>", _END_OF_TEXT),
        {"bos": "<|startoftext|>", "eos": _END_OF_TEXT, "pad": _END_OF_TEXT, "unk": _END_OF_TEXT},
        "clip",
        {"unk_token": _END_OF_TEXT, "suffix": "</w>"},
    ),
    "bert": _bert(lowercase=True),
    "bert-cased": _bert(lowercase=False),
    "llama": Preset(
        "bpe",
        _MARKED_SPACES,
        ("<unk>", "<s>", "</s>", "<pad>"),
        {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<pad>"},
        "bos",
        {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
    ),
    "t5": Preset(
        "unigram",
        {
            "normalizer": sequence("normalizers", [{"type": "Nmt"}, {"type": "NFKC"}]),
            "pre_tokenizer": sequence("pretokenizers", [{"type": "WhitespaceSplit"}, metaspace("always")]),
            "decoder": metaspace("always"),
        },
        ("<pad>", "</s>", "<unk>"),
        {"pad": "<pad>", "eos": "</s>", "unk": "<unk>"},
        "eos",
    ),
    "fastbpe": Preset(
        "bpe",
        {"pre_tokenizer": {"type": "WhitespaceSplit"}, "decoder": {"type": "BPEDecoder", "suffix": "</w>"}},
        _ANGLE_SPECIALS,
        _ANGLE_ROLES,
        model_options={"unk_token": "<unk>", "suffix": "</w>"},
    ),
    "xlm": Preset(
        "fastbpe",
        {"decoder": {"type": "BPEDecoder", "suffix": "</w>"}},
        ("<s>", "</s>", "<pad>", "<unk>", *(f"<special{number}>" for number in range(10))),
        _ANGLE_ROLES | {"mask": "<special1>"},
        "xlm",
    ),
}

# What each --model gives when no preset is named.
DEFAULTS = {
    "bpe": Preset("bpe", bytes_split_by(GPT4O_PATTERN), _ANGLE_SPECIALS, _ANGLE_ROLES),
    "wordpiece": PRESETS["bert-cased"],
    "unigram": Preset(
        "unigram",
        _MARKED_SPACES | {"pre_tokenizer": split(r"▁?[^▁\n]+|▁+(?![^▁\n])|▁+|\n+")},
        _ANGLE_SPECIALS,
        _ANGLE_ROLES,
        model_options={"byte_fallback": True},
    ),
    "char": Preset("char", {"decoder": {"type": "Fuse"}}, _ANGLE_SPECIALS, _ANGLE_ROLES),
    "word": Preset("word", {"pre_tokenizer": {"type": "Whitespace"}}, _ANGLE_SPECIALS, _ANGLE_ROLES),
}

# The layouts for one text and for a pair. RobertaProcessing lays a pair out by itself.
_WRAPS = {
    "bert": ("cls A sep", "cls A sep B:1 sep:1"),
    "bos": ("bos A", "bos A bos:1 B:1"),
    "clip": ("bos A eos", ""),
    "eos": ("A eos", "A eos B:1 eos:1"),
    "roberta": ("bos A eos", ""),
    "xlm": ("bos A eos", "bos A eos B:1 eos:1"),
}
# The presets that can say how to read bare files.
READABLE = tuple(name for name in PRESETS if name not in ("llama", "t5"))


def template(layouts: tuple[str, str], tokens: dict[str, str | None], id_of: Callable[[str], int | None]) -> Json:
    """Return the post-processor for the layouts, in which a word in lower case is a role and ":1" a type id."""

    def item(word: str) -> Item:
        name, _, type_id = word.partition(":")
        if name in ("A", "B"):
            return Slot("AB".index(name), int(type_id or 0))
        token = tokens.get(name)
        if token is None or (id_ := id_of(token)) is None:
            raise TokenizerError(f"its class needs a {name.upper()} token; set {name}_token in tokenizer_config.json")
        return Inserted(id_, token, int(type_id or 0))

    single, pair = (list(map(item, layout.split())) for layout in layouts)
    return template_of(single, pair)


def template_around(before: dict[str, int], after: dict[str, int]) -> Json | None:
    """Return the post-processor that puts these tokens around each text."""

    def layout(number: int) -> list[Item]:
        first, last = ([Inserted(id_, token, number) for token, id_ in side.items()] for side in (before, after))
        return [*first, Slot(number, number), *last]

    return template_of(layout(0), layout(0) + layout(1)) if before or after else None


def wrap_roles(preset: Preset) -> list[str]:
    return list(filter(str.islower, _WRAPS[preset.wrap][0].split())) if preset.wrap else []


def wrapping(preset: Preset, roles: dict[str, str | None], id_of: Callable[[str], int | None]) -> Json | None:
    """Return the post-processor that puts the preset's tokens around a text."""
    if preset.wrap is None:
        return None
    markers: dict[str, list[Any]] = {}
    for role in wrap_roles(preset):
        token = roles.get(role)
        if token is None or id_of(token) is None:
            raise TokenizerError(
                f"the vocabulary has no {token or role.upper()} token; choose another {flag('--preset')}"
            )
        markers[role] = [token, id_of(token)]
    if preset.wrap in ("roberta", "clip"):
        prefix_space = bool(preset.components["pre_tokenizer"].get("add_prefix_space"))
        options = {"trim_offsets": preset.wrap == "roberta", "add_prefix_space": prefix_space}
        return {"type": "RobertaProcessing", "sep": markers["eos"], "cls": markers["bos"], **options}
    return template(_WRAPS[preset.wrap], roles, id_of)
