"""A tokenizer to a directory that transformers loads, or to a file in the format that its name implies."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import replace

from tokcli.errors import OutputError, TokenizerError, UsageError, quote, stop, warn
from tokcli.formats.export import Export, kind_of
from tokcli.formats.hf.classes.fit import forced_class_problem
from tokcli.formats.hf.config import read_model_type
from tokcli.formats.hf.model_directory import directory_files
from tokcli.formats.hf.tokenizer_json import tokenizer_json
from tokcli.formats.leftovers import check_leftovers, note_old_records
from tokcli.formats.targets import Destination, implied_format
from tokcli.models.bpe import Bpe
from tokcli.models.unigram import Unigram
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.definition import LISTED_TOKENS
from tokcli.pipeline.pipeline import ROLES, Pipeline
from tokcli.pipeline.spec import Json
from tokcli.storage.output import atomic_output, check_writable, make_directories, names_directory

_SPLIT_SPECIALS = "tokenizer.json cannot hold the config's split_special_tokens"


def check_target(pipeline: Pipeline, path: str, roles: Iterable[str] = (), *, is_new: bool = False) -> None:
    """Find out before the work whether its result can be saved, with the `roles` that the user has given.

    A vocabulary that `is_new` has yet to be trained.
    """
    definition = pipeline.definition
    refuse_dictionary(pipeline)
    if not names_directory(path):
        _check_file(pipeline, path, roles)
    check_writable(path, makes_directories=names_directory(path))
    destination = Destination.of(path, "dir" if names_directory(path) else _other_format(path) or "hf")
    written = [destination.name, *dict(definition.files)]
    written += ["vocab.json", "merges.txt"] if definition.segmenter or destination.format == "vocab-merges" else []
    if destination.format == "dir":
        check_model_type(pipeline, path)
        written += ["tokenizer_config.json", *["tokenizer.json"] * (not definition.segmenter and not pipeline.base)]
        written += ["chat_template.jinja"] * isinstance(definition.settings.get("chat_template"), str)
    check_leftovers(pipeline, destination, written, is_new=is_new)


def _check_file(pipeline: Pipeline, path: str, roles: Iterable[str]) -> None:
    definition = pipeline.definition
    if definition.segmenter or pipeline.base:
        what = "XLM's Moses rules" if definition.segmenter else "Marian's two SentencePiece models"
        raise UsageError(f"{path} cannot hold {what}; name a directory, with a final /")
    if (format_ := _other_format(path)) and (obstacle := _obstacle(pipeline, format_)):
        raise UsageError(f"{path} cannot hold {obstacle}; name a .json file or a directory, with a final /")
    if not format_ and definition.literal_special:
        raise UsageError(f"{_SPLIT_SPECIALS}; name a directory, with a final /")
    if format_ == "gguf":
        from tokcli.formats.proof import refuse_to_replace_weights

        refuse_to_replace_weights(path)
    if roles and not format_:
        require_roles(pipeline, _as_bare_json(pipeline), roles, path)


def refuse_dictionary(pipeline: Pipeline) -> None:
    if pipeline.base and not pipeline.definition.files:
        raise UsageError("no file holds a tokenizer together with a dictionary; save each of the two by itself")


def require_roles(source: Pipeline, result: Pipeline, roles: Iterable[str], path: str) -> None:
    """Stop unless the file that is read back as `result` keeps these roles."""
    for role in roles:
        if problem := _lost_role(source, result, role, path):
            stop(problem, UsageError)


def _lost_role(source: Pipeline, result: Pipeline, role: str, path: str) -> str | None:
    wanted, found = source.role_id(role), result.role_id(role)
    if wanted is None or wanted == found:
        return None
    return (
        f"{path} has no place for the {role.upper()} token {quote(source.tokens[wanted])}, and loads with "
        f"{'none' if found is None else quote(result.tokens[found])}; name a directory, with a final /"
    )


def _as_bare_json(pipeline: Pipeline) -> Pipeline:
    """A tokenizer.json has no roles, so they follow from its tokens' names."""
    return Pipeline(replace(pipeline.definition, roles={}))


def save(pipeline: Pipeline, path: str, companions: dict[str, bytes] | None = None, record: Json | None = None) -> None:
    """A format other than HF's is proved as `convert` proves it, and is refused if it would change any id.

    A directory also gets the `record` of its training.
    """
    check_target(pipeline, path, [role for role in ROLES if record and f"{role}_token" in record["settings"]])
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
    else:
        files = {path: tokenizer_json(pipeline)}
        has_config = LISTED_TOKENS in pipeline.definition.settings
        if has_config and (problem := _lost_role(pipeline, _as_bare_json(pipeline), "eos", path)):
            warn(problem)
    files |= companions or {}
    note_old_records(path, files)
    write_files(files, path if names_directory(path) else "")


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
    problem = forced_class_problem(pipeline, pipeline.definition.model_type)
    return Export(directory_files(pipeline), notes=[problem] if problem else [])


def check_model_type(pipeline: Pipeline, directory: str) -> None:
    try:
        model_type = read_model_type(directory)
    except TokenizerError:  # A file of so common a name may be any program's.
        return
    if problem := forced_class_problem(pipeline, model_type):
        stop(problem, OutputError)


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
    proof.report()
    write_files({destination.path(name): data for name, data in proof.export.files.items()} | companions, "")
