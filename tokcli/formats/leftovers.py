"""What is in a directory already, and whether a tokenizer that is written there would clash with it."""

import os
import re
from collections.abc import Collection

from tokcli.errors import OutputError, TokcliError, logging_warnings, note, stop
from tokcli.formats.hf.config import TEMPLATE_DIRECTORY, read_config
from tokcli.formats.id_map import id_map_path
from tokcli.formats.loading import load_pipeline
from tokcli.formats.registry import Destination
from tokcli.pipeline.pipeline import Pipeline
from tokcli.storage import files
from tokcli.storage.local import reporting_failure
from tokcli.storage.output import names_directory

_WHOLE, _CONFIG, _PROCESSOR = "tokenizer.json", "tokenizer_config.json", "processor_config.json"
_TOKEN_CONFIGS = (_CONFIG, "added_tokens.json", "special_tokens_map.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", TEMPLATE_DIRECTORY)
_VOCABULARY = re.compile(
    r"tokenizer\.(json|gguf|tiktoken|model(\.v\w+)?)|(vocab|tekken)\.json|(vocab|merges|dict)\.txt|codes"
    r"|(spiece|spm|sentencepiece\.bpe)\.model|(source|target)\.spm"
)
_WEIGHTS = re.compile(
    r".*\.(safetensors|ckpt)|.*(model|consolidated|ckpt|checkpoint|weights).*\.(bin|pth?|h5|msgpack|onnx)"
)


def check_leftovers(pipeline: Pipeline, destination: Destination, written: Collection[str], *, is_new: bool) -> None:
    """Stop where weights would lose their tokenizer, or where old files would be read with the new ones.

    `written` are the names of the new files. A vocabulary that `is_new` has yet to be trained, and matches no old one.
    """
    directory, is_whole = destination.directory or ".", destination.makes_directory
    if not ((is_whole or _VOCABULARY.fullmatch(destination.name)) and files.is_directory(directory)):
        return
    with reporting_failure(directory):
        names = sorted(files.list_directory(directory))
    if not (is_whole or destination.name in (_WHOLE, *names)):
        return  # Such a file is read only by one who names it.
    vocabularies = list(filter(_VOCABULARY.fullmatch, names))
    weights = list(filter(_WEIGHTS.fullmatch, names)) if vocabularies or is_whole else []
    configs = [name for name in _TOKEN_CONFIGS if name in names]
    if _CONFIG in written and pipeline.added:  # Its list of added tokens makes readers ignore the other two.
        configs = []
    templates = [name for name in _TEMPLATES if name in names]
    if _PROCESSOR in names and b'"chat_template"' in files.read_start(destination.path(_PROCESSOR), 1 << 20):
        templates.append(_PROCESSOR)
    kept = [name for name in (*vocabularies * is_whole, *configs, *templates) if name not in written]
    if not (kept or weights):
        return
    old = _old_tokenizer(directory) if vocabularies and not is_new else None
    moves_ids = is_new or (bool(vocabularies) and not (old and old.tokens.items() <= pipeline.tokens.items()))
    if weights and moves_ids:
        stop(
            f"{destination.path(weights[0])} holds weights that were not made for this vocabulary; "
            "write the tokenizer to another directory",
            OutputError,
        )
    if not moves_ids:
        is_same = old and (old.tokens, old.components) == (pipeline.tokens, pipeline.components)
        has_other_template = is_whole and _old_template(directory) != pipeline.definition.settings.get("chat_template")
        kept = [name for name in kept if (name == _WHOLE and not is_same) or (name in templates and has_other_template)]
    if kept:
        stop(
            f"{', '.join(map(destination.path, kept))} would stay in force beside the new tokenizer; "
            "remove what is outdated, or write to another directory",
            OutputError,
        )


def note_old_records(path: str, written: Collection[str]) -> None:
    """No tokenizer is read from these files, which say how an earlier one was made."""
    records = [id_map_path(path), *[os.path.join(path, "training.json")] * names_directory(path)]
    if kept := [record for record in records if record not in written and files.exists(record)]:
        note(f"Kept {' and '.join(kept)}, from an earlier run")


def _old_tokenizer(directory: str) -> Pipeline | None:
    try:
        with logging_warnings(is_shown=False):
            return load_pipeline(directory)
    except TokcliError:
        return None


def _old_template(directory: str) -> object:
    try:
        return read_config(directory).settings.get("chat_template")
    except TokcliError as error:
        return error  # It equals no template.
