"""The files of a model directory that transformers 4.57 and 5 both load, and run with tokcli's ids."""

import json
from dataclasses import replace

from tokcli.engine.models.bpe import FastBpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.definition import DICTIONARY_LANGUAGE, LISTED_TOKENS
from tokcli.engine.pipeline.moses import Moses
from tokcli.engine.pipeline.pipeline import ROLES, Pipeline
from tokcli.engine.pipeline.spec import Json
from tokcli.formats.bare_files import merges_txt, vocab_json
from tokcli.formats.class_pipelines import fits, forced_class_problem
from tokcli.formats.hf_classes import FROM_JSON_ONLY, GENERIC, WITH_LANGUAGE_TOKENS, class_named, short_name
from tokcli.formats.hf_config import NAMED_TOKENS, STANDARD_ROLES
from tokcli.formats.registry import Export, Format
from tokcli.formats.tokenizer_json import tokenizer_json

# These keys point at files and code that the new directory does not have.
_STALE_KEYS = (
    *("added_tokens_file", "auto_map", "fast_tokenizer_files", "from_slow", "is_local", "merges_file", "name_or_path"),
    *("special_tokens_map_file", "target_vocab_file", "tokenizer_file", "vocab_file", DICTIONARY_LANGUAGE),
)


def write_directory(pipeline: Pipeline, name: str) -> Export:
    problem = forced_class_problem(pipeline, pipeline.definition.model_type)
    return Export(directory_files(pipeline), notes=[problem] if problem else [])


def directory_files(pipeline: Pipeline) -> dict[str, bytes]:
    definition = pipeline.definition
    config = {key: value for key, value in definition.settings.items() if key not in _STALE_KEYS}
    files = dict(definition.files)
    if isinstance(definition.model, FastBpe) and isinstance(definition.segmenter, Moses):
        config["tokenizer_class"] = "XLMTokenizer"
        config["do_lowercase_and_remove_accent"] = definition.segmenter.lowercase
        config["moses_lang"] = definition.segmenter.lang  # ours; transformers always applies English rules
        files |= {"vocab.json": vocab_json(definition.model.vocab), "merges.txt": merges_txt(definition.model.merges)}
    elif not definition.base:
        if not _keeps_class(pipeline):
            config |= _for_generic_class(pipeline)
        elif isinstance(definition.model, Unigram):  # the class reads the scores with Python, and they decide ties
            pipeline = Pipeline(replace(definition, model=definition.model.for_any_parser()))
        files = {"tokenizer.json": tokenizer_json(pipeline)} | files
        config |= _settings_of_components(pipeline, config)
    if definition.literal_special or "split_special_tokens" in config:
        config["split_special_tokens"] = definition.literal_special
    config |= _token_settings(pipeline, config["tokenizer_class"])
    if isinstance(template := config.get("chat_template"), str):
        files["chat_template.jinja"] = template.encode()  # an older one would win over the config
    return files | {"tokenizer_config.json": f"{json.dumps(config, ensure_ascii=False, indent=2)}\n".encode()}


def _keeps_class(pipeline: Pipeline) -> bool:
    """A model's own class rebuilds the pipeline from the vocabulary, so it stays only where that changes no id."""
    definition, settings = pipeline.definition, pipeline.definition.settings
    name = settings.get("tokenizer_class")
    if not name or definition.departs_from_class or settings.get("auto_map"):
        return False
    if not (known := class_named(name)):
        return short_name(name) in FROM_JSON_ONLY  # it came with this very pipeline, and will run it as before
    if known.family in ("llama", "t5") and settings.get("add_prefix_space") is not None:
        return False  # transformers 4 would ask for the SentencePiece file
    # The generic class cannot switch languages, so it may not stand in for one that does.
    return known.family in WITH_LANGUAGE_TOKENS or fits(pipeline, known.family)


def _for_generic_class(pipeline: Pipeline) -> Json:
    """Spell out what the model's own class assumed, and what the two versions of the generic one assume differently."""
    settings = pipeline.definition.settings
    known = class_named(settings.get("tokenizer_class"))
    has_type_ids = known.has_type_ids if known and known.family != "generic" else _uses_type_ids(pipeline)
    assumed: Json = {"model_input_names": ["input_ids", *["token_type_ids"] * has_type_ids, "attention_mask"]}
    assumed |= {"padding_side": known.padding_side} if known and known.padding_side != "right" else {}
    assumed |= {"add_prefix_space": None} if known and known.family == "llama" else {}
    return {key: settings.get(key, value) for key, value in assumed.items()} | {"tokenizer_class": GENERIC}


def _settings_of_components(pipeline: Pipeline, config: Json) -> Json:
    """transformers 4 overwrites parts of a tokenizer.json from these keys, so they have to agree with it."""
    settings: Json = {}
    splitter = pipeline.components["pre_tokenizer"] or {}
    if splitter.get("type") == "ByteLevel" and splitter["add_prefix_space"] != bool(config.get("add_prefix_space")):
        settings["add_prefix_space"] = splitter["add_prefix_space"]
    known = class_named(config["tokenizer_class"])
    for key, ids in zip(("add_bos_token", "add_eos_token"), pipeline.template.around(True), strict=True):
        if key in config or (known and known.family in ("gemma", "llama")):
            settings[key] = bool(ids)
    return settings


def _token_settings(pipeline: Pipeline, saved_class: str) -> Json:
    """A tokenizer that came with a config keeps its roles and its list. Any other gets them by convention."""
    definition = pipeline.definition
    has_config = LISTED_TOKENS in definition.settings
    # Where a config or a class has settled the roles, convention must not add to them.
    own_class = definition.settings.get("tokenizer_class")
    are_settled = has_config and (definition.roles or own_class == saved_class or class_named(own_class))
    settings: Json = {}
    for role in dict.fromkeys((*(() if are_settled else STANDARD_ROLES), *definition.roles)):
        id_ = pipeline.role_id(role)
        # transformers makes a special token of whatever has a role, which could change ids.
        token = pipeline.added[id_].content if id_ in pipeline.added else None
        # A null would also take away a class's own token, and XLM's template needs its CLS and SEP.
        if token or role in ROLES or (role in STANDARD_ROLES and role in definition.roles):
            settings[f"{role}_token"] = token
    added = {token.content: token for _, token in sorted(pipeline.added.items())}
    if has_config:
        listed = [text for text in definition.settings[LISTED_TOKENS] if text in added]
    else:
        listed = [text for text, token in added.items() if token.special and text not in settings.values()]
    if named := definition.settings.get(NAMED_TOKENS):
        settings[NAMED_TOKENS] = {key: settings.get(key, text) for key, text in named.items() if text in added}
    # This also makes readers ignore an older added_tokens.json or special_tokens_map.json.
    numbered = {str(id_): token._asdict() for id_, token in pipeline.added.items()}
    return settings | {LISTED_TOKENS: listed, "added_tokens_decoder": numbered}


def _uses_type_ids(pipeline: Pipeline) -> bool:
    """Templates of all kinds number their texts, but only BERT's family has embeddings for that."""
    if not isinstance(pipeline.model, WordPiece) or not pipeline.components["post_processor"]:
        return False
    return any(item.type_id for item in pipeline.template.items(2, True))


DIR = Format(write=write_directory)
