"""A tokenizer to a tokenizer.json, or to a directory that transformers loads."""

import contextlib
import os

import orjson

from tokcli.errors import OutputError
from tokcli.files import atomic_output, reporting_failure
from tokcli.formats.bare_files import merges_txt, vocab_json
from tokcli.formats.tokenizer_json import tokenizer_json
from tokcli.models.fastbpe import FastBpe
from tokcli.pipeline.moses import Moses
from tokcli.pipeline.pipeline import ROLES, Pipeline
from tokcli.pipeline.spec import Json

_CARRIED_SETTINGS = ("chat_template", "model_max_length", "padding_side", "truncation_side", "lang2id", "id2lang")


def is_directory(path: str) -> bool:
    return path.endswith(("/", os.sep)) or os.path.isdir(path)


def save(pipeline: Pipeline, path: str) -> None:
    if not is_directory(path):
        if isinstance(pipeline.model, FastBpe):
            raise OutputError(f"cannot write {path}: tokenizer.json cannot hold XLM's Moses rules; name a directory/")
        write_files({path: tokenizer_json(pipeline)})
        return
    files = _directory_files(pipeline)
    with reporting_failure(path):
        os.makedirs(path, exist_ok=True)
    write_files({os.path.join(path, name): content for name, content in files.items()})


def write_files(files: dict[str, bytes]) -> None:
    """None takes its name until all have been written."""
    with contextlib.ExitStack() as outputs:
        for path, content in files.items():
            outputs.enter_context(atomic_output(path))(content)


def _directory_files(pipeline: Pipeline) -> dict[str, bytes]:
    definition = pipeline.definition
    # A model's own class would rebuild the pipeline from the vocabulary; the generic one runs the file.
    config: Json = {"tokenizer_class": "PreTrainedTokenizerFast"}
    config |= {key: definition.settings[key] for key in _CARRIED_SETTINGS if key in definition.settings}
    for role in dict.fromkeys((*ROLES, *definition.roles)):
        id_ = pipeline.role_id(role)
        # transformers makes a special token of whatever has a role, which could change ids.
        config[f"{role}_token"] = pipeline.added[id_].content if id_ in pipeline.added else None
    if isinstance(definition.model, FastBpe) and isinstance(definition.segmenter, Moses):
        config["tokenizer_class"] = "XLMTokenizer"
        config["do_lowercase_and_remove_accent"] = definition.segmenter.lowercase
        config["added_tokens_decoder"] = {str(id_): token._asdict() for id_, token in pipeline.added.items()}
        files = {"vocab.json": vocab_json(definition.model.vocab), "merges.txt": merges_txt(definition.model.merges)}
    else:
        files = {"tokenizer.json": tokenizer_json(pipeline)}
    return files | {"tokenizer_config.json": orjson.dumps(config, option=orjson.OPT_INDENT_2) + b"\n"}
