"""The keys of tokenizer_config.json that change a tokenizer's components."""

from dataclasses import replace

from tokcli.errors import TokenizerError
from tokcli.formats.hf.classes.pipelines import LAYOUTS, bert_switches, metaspace, template
from tokcli.formats.hf.config import Config
from tokcli.pipeline.added_tokens import assign_ids
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.presets import TEKKEN_PATTERN, replacing, sequence, split, stages, template_around
from tokcli.pipeline.spec import Json

_MARK_SPACES = replacing("String", " ", "▁")
_STRIP_PREFIX = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")


def with_components(definition: Definition, **components: Json | None) -> Definition:
    return replace(definition, components=definition.components | components)


def added_ids(definition: Definition) -> dict[str, int]:
    return {token.content: id_ for id_, token in assign_ids(definition.added_tokens, definition.model).items()}


def with_class_template(definition: Definition, family: str) -> Definition:
    post_processor = template(LAYOUTS[family], definition.roles, added_ids(definition).get)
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

    normalizers = [step for step in listed("normalizer", "normalizers", "Prepend") if step != _MARK_SPACES]
    splitters = listed("pre_tokenizer", "pretokenizers", "Metaspace")
    if scheme == "always":
        normalizers += [{"type": "Prepend", "prepend": "▁"}, _MARK_SPACES]
    else:
        splitters.insert(0, metaspace(scheme, split=False))
    decoders = listed("decoder", "decoders", "Strip") + [_STRIP_PREFIX] * (scheme != "never")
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
        return with_components(definition, normalizer=components["normalizer"] | bert_switches(config.settings))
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
