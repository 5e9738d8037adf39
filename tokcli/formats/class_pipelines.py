"""The components that each class of transformers 5 puts around a vocabulary.

A class rebuilds a tokenizer from its vocabulary and the keys of tokenizer_config.json, so it may give other ids than
the tokenizer.json beside them.
"""

from dataclasses import replace

from tokcli.core.errors import TokenizerError
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.added_tokens import assign_ids
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.normalizers import normalizer_steps
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.post_processors import Template
from tokcli.engine.pipeline.pre_tokenizers import pre_tokenizer_steps
from tokcli.engine.pipeline.presets import (
    MARK_SPACES,
    PRESETS,
    QWEN35_PATTERN,
    STRIP_PREFIX,
    TEKKEN_PATTERN,
    byte_level,
    bytes_split_by,
    metaspace,
    replacing,
    sequence,
    split,
    stages,
    template,
    template_around,
)
from tokcli.engine.pipeline.spec import Json, Spec
from tokcli.engine.pipeline.steps import Piece, run_steps
from tokcli.formats.hf_config import Config

_WORDS = {"type": "WhitespaceSplit"}
_STRIP_END = {"type": "Strip", "strip_left": False, "strip_right": True}
_ONE_SPACE = replacing("Regex", " {2,}", " ")

# A family's layouts for one text and for a pair, as `template` takes them.
_BERT_LAYOUTS = ("cls A sep", "cls A sep B:1 sep:1")
_LAYOUTS = {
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

_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")

_UNKNOWN_IDS = {"albert": 1, "t5": 2, "xlm-roberta": 3, "deberta": None}  # None where the class looks it up
_BPE_FAMILIES = ("clip", "gemma", "gpt2", "llama", "qwen2", "roberta")
# For these model types, transformers 5 ignores the class that tokenizer_config.json names.
_FORCED_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5Tokenizer"),
    "hyperclovax_vision_v2": "GPT2Tokenizer",
}


def _bert_switches(settings: Json) -> Json:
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
        return components | {"normalizer": components["normalizer"] | _bert_switches(settings)}
    if family in ("gpt2", "roberta", "whisper"):
        return PRESETS["gpt2"].components | {"pre_tokenizer": byte_level(add_prefix_space=prefix_space)}
    if family == "qwen2":
        split, last = stages(PRESETS[family].components["pre_tokenizer"], "pretokenizers")
        splitter = sequence("pretokenizers", [split, last | {"add_prefix_space": prefix_space}])
        return PRESETS[family].components | {"pre_tokenizer": splitter}
    if family == "clip":
        return PRESETS[family].components
    if family == "gemma":
        return {"normalizer": MARK_SPACES}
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


def with_components(definition: Definition, **components: Json | None) -> Definition:
    return replace(definition, components=definition.components | components)


def added_ids(definition: Definition) -> dict[str, int]:
    return {token.content: id_ for id_, token in assign_ids(definition.added_tokens, definition.model).items()}


def with_class_template(definition: Definition, family: str) -> Definition:
    post_processor = template(_LAYOUTS[family], definition.roles, added_ids(definition).get)
    return with_components(definition, post_processor=post_processor)


def with_bos_and_eos(definition: Definition, config: Config, *, adds_bos: bool) -> Definition:
    """Apply add_bos_token and add_eos_token. `adds_bos` is the class's default."""
    wanted = {"bos": config.switch("add_bos_token", adds_bos), "eos": config.switch("add_eos_token", False)}
    if not any(wanted.values()):
        return definition
    pipeline = Pipeline(definition)
    ids = [pipeline.role_id(role) if is_wanted else None for role, is_wanted in wanted.items()]
    around = ({} if id_ is None else {pipeline.tokens[id_]: id_} for id_ in ids)
    return with_components(definition, post_processor=template_around(*around))


def with_llama_prefix(definition: Definition, scheme: str) -> Definition:
    """Put the space prefix before every stretch of text ("always"), before the first only, or nowhere."""

    def listed(name: str, key: str, *dropped: str) -> list[Json]:
        return [step for step in stages(definition.components.get(name), key) if step["type"] not in dropped]

    normalizers = [step for step in listed("normalizer", "normalizers", "Prepend") if step != MARK_SPACES]
    splitters = listed("pre_tokenizer", "pretokenizers", "Metaspace")
    if scheme == "always":
        normalizers += [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES]
    else:
        splitters.insert(0, metaspace(scheme, split=False))
    decoders = listed("decoder", "decoders", "Strip") + [STRIP_PREFIX] * (scheme != "never")
    return with_components(
        definition,
        normalizer=sequence("normalizers", normalizers),
        pre_tokenizer=sequence("pretokenizers", splitters),
        decoder=sequence("decoders", decoders),
    )


def with_switches(definition: Definition, config: Config) -> Definition:
    """Apply to a tokenizer.json the settings that transformers 4 and 5 both let win over it."""
    family, components = config.family, definition.components
    normalizer, splitter = components.get("normalizer"), components.get("pre_tokenizer")
    if config.settings.get("fast_tokenizer_files"):
        raise TokenizerError("the config's fast_tokenizer_files picks another file; name the one that you want")
    if family in ("bert", "mpnet") and _is(normalizer, "BertNormalizer"):
        return with_components(definition, normalizer=components["normalizer"] | _bert_switches(config.settings))
    if family in ("gpt2", "roberta", "whisper") and _is(splitter, "ByteLevel"):
        prefix_space = {"add_prefix_space": config.switch("add_prefix_space", False)}
        if components["pre_tokenizer"].get("add_prefix_space") == prefix_space["add_prefix_space"]:
            return definition
        if _is(components.get("post_processor"), "RobertaProcessing"):
            definition = with_components(definition, post_processor=components["post_processor"] | prefix_space)
        return with_components(definition, pre_tokenizer=components["pre_tokenizer"] | prefix_space)
    if config.settings.get("fix_mistral_regex") and config.model_type in _MISTRAL_TYPES and _is(splitter, "Sequence"):
        rest = stages(Pipeline(definition).components["pre_tokenizer"], "pretokenizers")[1:]
        return with_components(definition, pre_tokenizer=sequence("pretokenizers", [split(TEKKEN_PATTERN), *rest]))
    if family == "llama" and config.settings.get("add_prefix_space") is not None and definition.model.byte_fallback:
        return _with_chosen_prefix(definition, config)
    return definition


def _is(component: object, kind: str) -> bool:
    return isinstance(component, dict) and component.get("type") == kind


def _with_chosen_prefix(definition: Definition, config: Config) -> Definition:
    checked = Pipeline(definition).components
    steps = [*stages(checked["normalizer"], "normalizers"), *stages(checked["pre_tokenizer"], "pretokenizers")]
    schemes = ("always" if step["type"] == "Prepend" else step.get("prepend_scheme") for step in steps)
    present = next(filter(None, schemes), "never")
    if not config.settings["add_prefix_space"]:
        wanted = "never"
    else:
        wanted = "always" if config.switch("legacy", present != "first") else "first"
    return definition if wanted == present else with_llama_prefix(with_components(definition, **checked), wanted)


def fits(pipeline: Pipeline, family: str, **components: Json) -> bool:
    """`components` replace those of the family."""
    if not _model_fits(pipeline, family):
        return False
    charsmap = [
        step for step in stages(pipeline.components["normalizer"], "normalizers") if "Precompiled" in step.values()
    ]
    rebuilt = class_components(family, pipeline.definition.settings, charsmap) | components
    return _template_fits(pipeline, family) and _words(rebuilt) == _words(pipeline.components)


def forced_class_problem(pipeline: Pipeline, model_type: str | None) -> str | None:
    """`model_type` is that of the config.json beside the tokenizer."""
    forced = _FORCED_CLASSES.get(model_type or "")
    if not forced:
        return None
    own = {"pre_tokenizer": bytes_split_by(QWEN35_PATTERN)["pre_tokenizer"]} if forced == "Qwen3_5Tokenizer" else {}
    if fits(pipeline, "gpt2" if forced == "GPT2Tokenizer" else "qwen2", **own):
        return None
    return (
        f"beside a config.json with the model type {model_type}, AutoTokenizer of transformers 5 runs this "
        f"vocabulary as {forced}, which gives other ids; load it with PreTrainedTokenizerFast.from_pretrained, "
        "or keep it in a directory of its own"
    )


def _model_fits(pipeline: Pipeline, family: str) -> bool:
    model = pipeline.definition.model
    if family in ("bert", "mpnet"):
        return isinstance(model, WordPiece) and (model.prefix, model.max_word_length) == ("##", 100)
    if family in _UNKNOWN_IDS:
        return isinstance(model, Unigram) and not model.byte_fallback and _UNKNOWN_IDS[family] in (None, model.unk_id)
    if family not in _BPE_FAMILIES or not isinstance(model, Bpe):
        return False
    expected = ("", "</w>" * (family == "clip"), family in ("gemma", "llama"), False, 0)
    return (model.prefix, model.suffix, model.byte_fallback, model.ignore_merges, model.dropout) == expected


def _template_fits(pipeline: Pipeline, family: str) -> bool:
    if family not in _LAYOUTS:  # the class keeps the file's
        return True
    try:
        spelled = template(_LAYOUTS[family], pipeline.definition.roles, pipeline.token_to_id)
    except TokenizerError:
        return False
    rebuilt = Template.read(Spec(spelled, "post_processor"))
    return all(rebuilt.items(texts, True) == pipeline.template.items(texts, True) for texts in (1, 2))


def _words(components: Json) -> list[list[str]]:
    """One rule has many spellings, so rules are compared by how they split test strings."""
    from tokcli.engine.text.sample_strings import SENTENCES, sample_strings

    readers = {"normalizer": normalizer_steps, "pre_tokenizer": pre_tokenizer_steps}
    steps = [
        step for name, read in readers.items() if components.get(name) for step in read(Spec(components[name], name))
    ]
    texts = sample_strings()[: len(SENTENCES) + 400]
    return [[word.text for word in run_steps(steps, Piece(text, lead=lead))] for text in texts for lead in (0, 1)]
