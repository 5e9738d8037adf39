"""The components that each class of transformers 5 puts around a vocabulary."""

from collections.abc import Callable

from tokcli.errors import TokenizerError
from tokcli.pipeline.post_processors import Inserted, Item, Slot, template_of
from tokcli.pipeline.presets import PRESETS, byte_level, replacing, sequence, stages
from tokcli.pipeline.spec import Json

_WORDS = {"type": "WhitespaceSplit"}
_STRIP_END = {"type": "Strip", "strip_left": False, "strip_right": True}
_ONE_SPACE = replacing("Regex", " {2,}", " ")

# A family's layouts for one text and for a pair. A word in lower case is a role, and ":1" is a type id.
_BERT_LAYOUTS = ("cls A sep", "cls A sep B:1 sep:1")
LAYOUTS = {
    "albert": _BERT_LAYOUTS,
    "bert": _BERT_LAYOUTS,
    "byt5": ("A eos", "A eos B eos"),
    "clip": ("bos A eos", "bos A eos eos B eos"),
    "deberta": _BERT_LAYOUTS,
    "marian": ("A eos", "A B eos"),
    "mpnet": ("cls A sep", "cls A sep sep B sep"),
    "roberta": ("cls A sep", "cls A sep sep B sep"),
    "t5": ("A eos", "A eos B eos"),
    "xlm-roberta": ("bos A eos", "bos A eos eos B eos"),
}


def template(layouts: tuple[str, str], tokens: dict[str, str | None], id_of: Callable[[str], int | None]) -> Json:
    """Return the post-processor for the layouts, where `tokens` gives the token of each role."""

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


def metaspace(scheme: str, *, split: bool = True) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def bert_switches(settings: Json) -> Json:
    """Return the fields of BertNormalizer that the config decides."""
    strip_accents = settings.get("strip_accents")
    return {
        "lowercase": bool(settings.get("do_lower_case", True)),
        "handle_chinese_chars": bool(settings.get("tokenize_chinese_chars", True)),
        "strip_accents": None if strip_accents is None else bool(strip_accents),
    }


def class_components(family: str, settings: Json, charsmap: list[Json]) -> Json:
    """Return the normalizer, pre-tokenizer and decoder. `charsmap` holds the Precompiled step, if there is one."""
    prefix_space = bool(settings.get("add_prefix_space"))
    if family in ("bert", "mpnet"):
        components = PRESETS["bert"].components
        return components | {"normalizer": components["normalizer"] | bert_switches(settings)}
    if family in ("gpt2", "roberta", "whisper"):
        return PRESETS["gpt2"].components | {"pre_tokenizer": byte_level(add_prefix_space=prefix_space)}
    if family == "qwen2":
        split, last = stages(PRESETS[family].components["pre_tokenizer"], "pretokenizers")
        splitter = sequence("pretokenizers", [split, last | {"add_prefix_space": prefix_space}])
        return PRESETS[family].components | {"pre_tokenizer": splitter}
    if family == "clip":
        return PRESETS[family].components
    if family == "gemma":
        return {"normalizer": replacing("String", " ", "▁")}
    has_prefix = settings.get("add_prefix_space") in (None, True)
    if family == "llama":
        scheme = "never" if not has_prefix else "always" if settings.get("legacy") else "first"
        return {"pre_tokenizer": metaspace(scheme, split=False)}
    return _sentencepiece_components(family, settings, charsmap, has_prefix)


def _sentencepiece_components(family: str, settings: Json, charsmap: list[Json], has_prefix: bool) -> Json:
    lowercase = [{"type": "Lowercase"}] * bool(settings.get("do_lower_case", family == "albert"))
    scheme, normalizers, splitters = "always", charsmap, [_WORDS]
    if family in ("albert", "xlm-roberta") and not has_prefix:
        scheme = "never"
    if family == "albert":
        accents = [] if settings.get("keep_accents") else [{"type": "NFKD"}, {"type": "StripAccents"}]
        normalizers = [replacing("String", "``", '"'), replacing("String", "''", '"'), *accents, *lowercase, *charsmap]
    elif family == "deberta":
        plain = [replacing("Regex", r"\s{2,}|[\n\r\t]", " "), {"type": "NFC"}, _STRIP_END]
        normalizers = [*lowercase, *([*charsmap, _STRIP_END, _ONE_SPACE] if charsmap else plain)]
        splitters = [{"type": "Punctuation", "behavior": "Isolated"}] * bool(settings.get("split_by_punct"))
        scheme = "always" if has_prefix else "first"
    elif family == "mbart":
        normalizers = [*charsmap, _STRIP_END, replacing("Regex", " {2,}", "▁")]
    elif family == "mbart50":
        normalizers, splitters = [*charsmap, _STRIP_END, _ONE_SPACE], []
    elif family == "nllb":
        normalizers, splitters = [*charsmap, _ONE_SPACE] * bool(charsmap), []
    return {
        "normalizer": sequence("normalizers", normalizers),
        "pre_tokenizer": sequence("pretokenizers", [*splitters, metaspace(scheme)]),
        "decoder": metaspace(scheme),
    }
