"""A tokenizer to a tokenizer.json, or to a directory that transformers loads."""

import contextlib
import os

import orjson

from tokcli.errors import OutputError, UsageError, warn
from tokcli.formats.export import Export
from tokcli.formats.hf.bare_files import merges_txt, vocab_json
from tokcli.formats.hf.tokenizer_json import tokenizer_json
from tokcli.models.fastbpe import FastBpe
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.moses import Moses
from tokcli.pipeline.pipeline import ROLES, Pipeline
from tokcli.pipeline.spec import Json
from tokcli.storage.files import exists
from tokcli.storage.output import atomic_output, check_writable, make_directories, names_directory

_CARRIED_SETTINGS = (
    "chat_template",
    "model_input_names",
    "model_max_length",
    "padding_side",
    "truncation_side",
    "lang2id",
    "id2lang",
)


def check_target(pipeline: Pipeline, path: str) -> None:
    """Find out before the work whether its result can be saved."""
    if pipeline.base:
        raise UsageError("no file holds a tokenizer together with a dictionary; save each of the two by itself")
    if pipeline.definition.segmenter and not names_directory(path):
        raise UsageError(f"{path} cannot hold XLM's Moses rules; name a directory, with a final /")
    if pipeline.definition.segmenter and exists(os.path.join(path, "tokenizer.json")):
        raise OutputError(f"{path} holds a tokenizer.json, which would hide this tokenizer; name another directory")
    check_writable(path, makes_directories=names_directory(path))


def save(pipeline: Pipeline, path: str, companions: dict[str, bytes] | None = None) -> None:
    check_target(pipeline, path)
    if pipeline.definition.dialect:
        warn("HF runs this vocabulary a little differently from its own library; tokcli convert shows where")
    if names_directory(path):
        files = {os.path.join(path, name): content for name, content in _directory_files(pipeline).items()}
        warn_of_leftovers(pipeline, path, files.keys() | (companions or {}).keys())
    else:
        files = {path: tokenizer_json(pipeline)}
    write_files(files | (companions or {}), path if names_directory(path) else "")


def write_files(files: dict[str, bytes], new_directory: str) -> None:
    """No file takes its name until all have been written."""
    if new_directory:
        make_directories(new_directory)
    with contextlib.ExitStack() as outputs:
        for name, content in files.items():
            outputs.enter_context(atomic_output(name))(content)


def write_json(pipeline: Pipeline, name: str) -> Export:
    losses = ["tokenizer.json cannot hold XLM's Moses rules"] * bool(pipeline.definition.segmenter)
    return Export({name: tokenizer_json(pipeline)}, losses)


def write_directory(pipeline: Pipeline, name: str) -> Export:
    return Export(_directory_files(pipeline))


def warn_of_leftovers(pipeline: Pipeline, directory: str, written: set[str]) -> None:
    names = ["config.json", "chat_template.jinja", "id_map.json"]
    names += [] if pipeline.added else ["added_tokens.json", "special_tokens_map.json"]
    paths = (os.path.join(directory, name) for name in names)
    if leftovers := [path for path in paths if path not in written and exists(path)]:
        warn(f"kept {', '.join(leftovers)}, which may be read along with the new tokenizer; remove what is outdated")


def _directory_files(pipeline: Pipeline) -> dict[str, bytes]:
    definition = pipeline.definition
    # A model's own class would rebuild the pipeline from the vocabulary; the generic one runs the file.
    config: Json = {"tokenizer_class": "PreTrainedTokenizerFast"}
    config |= {key: definition.settings[key] for key in _CARRIED_SETTINGS if key in definition.settings}
    for role in dict.fromkeys((*ROLES, *definition.roles)):
        id_ = pipeline.role_id(role)
        # transformers makes a special token of whatever has a role, which could change ids.
        config[f"{role}_token"] = pipeline.added[id_].content if id_ in pipeline.added else None
    with_roles = {value for key, value in config.items() if key.endswith("_token")}
    specials = (token.content for id_, token in sorted(pipeline.added.items()) if token.special)
    config["additional_special_tokens"] = [token for token in specials if token not in with_roles]
    if _uses_type_ids(pipeline):  # the generic class leaves them out, and a pair would run as one segment
        config.setdefault("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
    # This also makes readers ignore an older added_tokens.json or special_tokens_map.json.
    config["added_tokens_decoder"] = {str(id_): token._asdict() for id_, token in pipeline.added.items()}
    if isinstance(definition.model, FastBpe) and isinstance(definition.segmenter, Moses):
        config["tokenizer_class"] = "XLMTokenizer"
        config["do_lowercase_and_remove_accent"] = definition.segmenter.lowercase
        config["moses_lang"] = definition.segmenter.lang  # ours; transformers always applies English rules
        files = {
            "vocab.json": vocab_json(definition.model.vocab),
            "merges.txt": merges_txt(definition.model.merges),
        }
    else:
        files = {"tokenizer.json": tokenizer_json(pipeline)}
    if isinstance(template := config.get("chat_template"), str):
        files["chat_template.jinja"] = template.encode()  # an older one would win over the config
    return files | {"tokenizer_config.json": orjson.dumps(config, option=orjson.OPT_INDENT_2) + b"\n"}


def _uses_type_ids(pipeline: Pipeline) -> bool:
    """Templates of all kinds number their texts, but only BERT's family has embeddings for that."""
    if not isinstance(pipeline.model, WordPiece) or not pipeline.components["post_processor"]:
        return False
    is_distilled = "Distil" in str(pipeline.definition.settings.get("tokenizer_class"))
    return not is_distilled and any(item.type_id for item in pipeline.template.items(2, True))
