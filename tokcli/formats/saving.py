"""A tokenizer to a directory that transformers loads, or to a file in the format that its name implies."""

import contextlib
import os

from tokcli.errors import OutputError, TokenizerError, UsageError, warn
from tokcli.formats.export import Export, kind_of
from tokcli.formats.hf.classes.fit import warn_of_forced_class
from tokcli.formats.hf.config import TEMPLATE_DIRECTORY, read_model_type
from tokcli.formats.hf.model_directory import directory_files
from tokcli.formats.hf.tokenizer_json import tokenizer_json
from tokcli.formats.targets import Destination, implied_format
from tokcli.models.bpe import Bpe
from tokcli.models.unigram import Unigram
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.spec import Json
from tokcli.storage.files import exists
from tokcli.storage.output import atomic_output, check_writable, make_directories, names_directory

_SPLIT_SPECIALS = "tokenizer.json cannot hold the config's split_special_tokens"


def check_target(pipeline: Pipeline, path: str) -> None:
    """Find out before the work whether its result can be saved."""
    definition = pipeline.definition
    if names_directory(path):
        check_directory(pipeline, path)
    elif pipeline.base and not definition.files:
        raise UsageError("no file holds a tokenizer together with a dictionary; save each of the two by itself")
    elif definition.segmenter or pipeline.base:
        what = "XLM's Moses rules" if definition.segmenter else "Marian's two SentencePiece models"
        raise UsageError(f"{path} cannot hold {what}; name a directory, with a final /")
    elif (format_ := _other_format(path)) and (obstacle := _obstacle(pipeline, format_)):
        raise UsageError(f"{path} cannot hold {obstacle}; name a .json file or a directory, with a final /")
    elif not format_ and definition.literal_special:
        raise UsageError(f"{_SPLIT_SPECIALS}; name a directory, with a final /")
    elif format_ == "gguf":
        from tokcli.formats.proof import refuse_to_replace_weights

        refuse_to_replace_weights(path)
    check_writable(path, makes_directories=names_directory(path))


def check_directory(pipeline: Pipeline, path: str) -> None:
    definition = pipeline.definition
    if pipeline.base and not definition.files:
        raise UsageError("no file holds a tokenizer together with a dictionary; save each of the two by itself")
    if (definition.segmenter or pipeline.base) and exists(os.path.join(path, "tokenizer.json")):
        raise OutputError(f"{path} holds a tokenizer.json, which would hide this tokenizer; name another directory")


def save(pipeline: Pipeline, path: str, companions: dict[str, bytes] | None = None, record: Json | None = None) -> None:
    """A format other than HF's is proved as `convert` proves it, and is refused if it would change any id.

    A directory also gets the `record` of its training.
    """
    check_target(pipeline, path)
    if format_ := _other_format(path):
        _save_proved(pipeline, Destination.of(path, format_), companions or {})
        return
    if (dialect := pipeline.definition.dialect) and not dialect.is_slight:
        warn("HF runs this vocabulary a little differently from its own library; tokcli convert shows where")
    if names_directory(path):
        files = {os.path.join(path, name): content for name, content in directory_files(pipeline).items()}
        if record:
            from tokcli.formats.training_record import record_file

            files |= record_file(path, pipeline, record)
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
    return Export({name: tokenizer_json(pipeline)}, losses + [_SPLIT_SPECIALS] * pipeline.definition.literal_special)


def write_directory(pipeline: Pipeline, name: str) -> Export:
    warn_of_forced_class(pipeline, pipeline.definition.model_type)
    return Export(directory_files(pipeline))


def warn_of_leftovers(pipeline: Pipeline, directory: str, written: set[str]) -> None:
    names = [
        "config.json",
        "chat_template.jinja",
        "chat_template.json",
        TEMPLATE_DIRECTORY,
        "id_map.json",
        "training.json",
    ]
    names += [] if pipeline.added else ["added_tokens.json", "special_tokens_map.json"]
    paths = (os.path.join(directory, name) for name in names)
    if leftovers := [path for path in paths if path not in written and exists(path)]:
        warn(f"kept {', '.join(leftovers)}, which may be read along with the new tokenizer; remove what is outdated")
    with contextlib.suppress(TokenizerError):  # a broken config.json has just been named
        warn_of_forced_class(pipeline, read_model_type(directory))


def writes_bare_json(path: str) -> bool:
    return not (names_directory(path) or _other_format(path))


def _other_format(path: str) -> str | None:
    """Return the format that the name implies, unless it is HF's. A dictionary may well be called vocab.json."""
    return None if names_directory(path) or path.lower().endswith(".json") else implied_format(path)


def _obstacle(pipeline: Pipeline, format_: str) -> str | None:
    """Return what the format has no place for, as far as that shows before a tokenizer has its vocabulary."""
    model, is_byte_level = pipeline.definition.model, pipeline.is_byte_level
    is_plain_bpe = isinstance(model, Bpe) and not (model.prefix or model.suffix)
    is_scored = not is_byte_level and (is_plain_bpe or isinstance(model, Unigram))
    runs_in_llamacpp = is_scored and model.byte_fallback == is_plain_bpe
    holds = {
        "gguf": (is_plain_bpe and is_byte_level) or runs_in_llamacpp or isinstance(model, WordPiece),
        "sentencepiece": is_scored,
        "tiktoken": is_plain_bpe and is_byte_level,
        "vocab-merges": isinstance(model, Bpe),
        "vocab-txt": isinstance(model, WordPiece),
    }
    if not holds.get(format_, True):
        return f"this {'byte-level ' * is_byte_level}{kind_of(model)} model"
    if format_ == "gguf" and isinstance(model, Bpe) and is_byte_level and not model.merge_ids:
        from tokcli.formats.gguf.splits import KNOWN_RECIPES, nearest_rule

        if not nearest_rule(pipeline.components["pre_tokenizer"], ignores_merges=model.ignore_merges)[1]:
            return f"this split rule, for which llama.cpp has no name ({KNOWN_RECIPES})"
    has_no_normalizer = is_byte_level and format_ in ("gguf", "tiktoken")
    return "the normalizer of a byte-level model" if has_no_normalizer and pipeline.components["normalizer"] else None


def _save_proved(pipeline: Pipeline, destination: Destination, companions: dict[str, bytes]) -> None:
    from tokcli.formats.proof import prove

    proof = prove(pipeline, destination)
    if proof.problems:
        raise TokenizerError(
            f"{destination.path(destination.name)} was not written, since {'; '.join(proof.problems)}. "
            "Name a .json file or a directory, which tokcli convert --allow-lossy can then convert"
        )
    for note in proof.notes:
        warn(note)
    write_files({destination.path(name): data for name, data in proof.export.files.items()} | companions, "")
