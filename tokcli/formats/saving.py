"""Saving a tokenizer. A conversion is first proved: it is written aside, loaded, and compared with its source."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tokcli.errors import OutputError, TokenizerError, UsageError, logging_warnings, note, quote, stop, warn
from tokcli.formats.companion import SUFFIX
from tokcli.formats.detection import is_gguf
from tokcli.formats.export import Export, Format, kind_of
from tokcli.formats.fingerprint import fingerprint
from tokcli.formats.gguf.metadata import read_metadata
from tokcli.formats.hf.classes.fit import forced_class_problem
from tokcli.formats.hf.config import read_model_type
from tokcli.formats.hf.model_directory import directory_files
from tokcli.formats.hf.tokenizer_json import SPLIT_SPECIALS, tokenizer_json
from tokcli.formats.leftovers import check_leftovers, note_old_records
from tokcli.formats.loading import load_pipeline
from tokcli.formats.registry import Destination, format_named, implied_format
from tokcli.kernels.blocks import Documents
from tokcli.models.bpe import Bpe
from tokcli.pipeline.definition import LISTED_TOKENS
from tokcli.pipeline.pipeline import ROLES, Pipeline
from tokcli.pipeline.spec import Json
from tokcli.storage import files
from tokcli.storage.local import reporting_failure
from tokcli.storage.output import atomic_output, check_writable, make_directories, names_directory

RECORD_FORMAT, RECORD_VERSION = "tokcli-training", 1
_SHOWN_ROLES = ("bos", "eos", "pad")


def check_target(pipeline: Pipeline, path: str, roles: Iterable[str] = (), *, is_new: bool = False) -> None:
    """Find out before the work whether its result can be saved, with the `roles` that the user has given.

    A vocabulary that `is_new` has yet to be trained.
    """
    definition = pipeline.definition
    _refuse_dictionary(pipeline)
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
    if (format_ := _other_format(path)) and (obstacle := _obstacle(pipeline, format_named(format_))):
        raise UsageError(f"{path} cannot hold {obstacle}; name a .json file or a directory, with a final /")
    if not format_ and definition.literal_special:
        raise UsageError(f"{SPLIT_SPECIALS}; name a directory, with a final /")
    if format_ == "gguf":
        _refuse_to_replace_weights(path)
    if roles and not format_:
        _require_roles(pipeline, _as_bare_json(pipeline), roles, path)


def _refuse_dictionary(pipeline: Pipeline) -> None:
    if pipeline.base and not pipeline.definition.files:
        raise UsageError("no file holds a tokenizer together with a dictionary; save each of the two by itself")


def _require_roles(source: Pipeline, result: Pipeline, roles: Iterable[str], path: str) -> None:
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
        contents = {os.path.join(path, name): content for name, content in directory_files(pipeline).items()}
        if record:
            contents[os.path.join(path, "training.json")] = _record_json(pipeline, record)
    else:
        contents = {path: tokenizer_json(pipeline)}
        has_config = LISTED_TOKENS in pipeline.definition.settings
        if has_config and (problem := _lost_role(pipeline, _as_bare_json(pipeline), "eos", path)):
            warn(problem)
    contents |= companions or {}
    note_old_records(path, contents)
    write_files(contents, path if names_directory(path) else "")


def _record_json(pipeline: Pipeline, record: Json) -> bytes:
    """The record has the tokenizer's hash, which shows if that is changed later."""
    document = {"format": RECORD_FORMAT, "version": RECORD_VERSION, "tokenizer": fingerprint(pipeline), **record}
    return json.dumps(document, indent=2).encode() + b"\n"


def write_files(contents: dict[str, bytes], new_directory: str) -> None:
    """No file takes its name until all have been written."""
    if new_directory:
        make_directories(new_directory)
    with contextlib.ExitStack() as outputs:
        for name, content in contents.items():
            outputs.enter_context(atomic_output(name))(content)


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


def _obstacle(pipeline: Pipeline, format_: Format) -> str | None:
    if format_.holds_model(pipeline):
        return format_.obstacle(pipeline)
    return f"this {'byte-level ' * pipeline.is_byte_level}{kind_of(pipeline.definition.model)} model"


def _save_proved(pipeline: Pipeline, destination: Destination, companions: dict[str, bytes]) -> None:
    proof = prove(pipeline, destination)
    if proof.problems:
        raise TokenizerError(
            f"{destination.path(destination.name)} was not written, since {'; '.join(proof.problems)}. "
            "Name a .json file or a directory, which tokcli convert --allow-lossy can then convert"
        )
    proof.report()
    write_files({destination.path(name): data for name, data in proof.export.files.items()} | companions, "")


class Proof(NamedTuple):
    """The result of comparing a converted tokenizer with its source."""

    export: Export
    texts: int  # these give the same ids
    excused: int  # on these texts the libraries differ
    problems: list[str]  # there are none if the result is the same tokenizer
    notes: list[str]  # on how the format's own library runs it
    lost_settings: list[str]  # for which the chosen format has no place

    def report(self) -> None:
        for message in (*self.problems, *self.lost_settings):
            warn(message)
        for message in self.notes:
            note(f"Note: {message}")


def prove(
    source: Pipeline,
    destination: Destination,
    corpus: Iterable[Documents] = (),
    *,
    export: Export | None = None,
    roles: Iterable[str] = (),
) -> Proof:
    """Nothing is written to the destination. The result has to keep the `roles` that the user has given."""
    from tokcli.formats.equivalence import Comparison, spelled_row, vocabulary_difference

    export = export or destination.export(source)
    _check_destination(source, destination, export)
    result = _loaded(export, destination)
    _require_roles(source, result, roles, destination.path(destination.name))
    comparison = Comparison(source, result)
    comparison.check_built_in()
    for documents in corpus:
        comparison.check(documents)
    problems = [*export.losses, *filter(None, [vocabulary_difference(source, result)])]
    if isinstance(source.model, Bpe) and source.model.dropout != getattr(result.model, "dropout", 0):
        problems.append("the tokenizer's own dropout would be lost")
    if difference := comparison.smallest_difference():
        before, after = map(spelled_row, (source, result), difference.rows)
        problems.append(f"the text {quote(difference.text)} gives {before}, and would give {after}")
    notes = [f"ids differ for {kind}, as in {quote(text)}" for kind, text in comparison.library_differences()]
    lost = _lost_settings(source, result, destination)
    if source.template.around(True) == result.template.around(True):
        notes += export.notes
    else:
        lost += export.notes or [f"{destination.name} has no place for the BOS and EOS template"]
    return Proof(export, comparison.texts - comparison.excused, comparison.excused, problems, notes, lost)


def _refuse_to_replace_weights(path: str) -> None:
    try:
        holds_weights = is_gguf(path) and read_metadata(path).tensors > 0
    except TokenizerError:
        holds_weights = True  # there is no telling
    if holds_weights:
        raise OutputError(f"{path} holds a model's weights, which would be lost; name another file")


def _check_destination(source: Pipeline, destination: Destination, export: Export) -> None:
    main = destination.path(destination.name)
    _refuse_dictionary(source)
    is_new = destination.makes_directory
    check_writable(destination.directory if is_new else main, makes_directories=is_new)
    _refuse_to_replace_weights(main)
    if files.exists(main + SUFFIX) and destination.name + SUFFIX not in export.files:
        raise OutputError(f"{main + SUFFIX} would be read along with the new file; remove it, or name another file")


def _loaded(export: Export, destination: Destination) -> Pipeline:
    with (
        reporting_failure(files.temporary_place()),
        files.temporary_directory() as directory,
        logging_warnings(is_shown=False),  # they would name these files; the comparison finds what matters
    ):
        write_files({os.path.join(directory, name): content for name, content in export.files.items()}, "")
        try:
            return load_pipeline(os.path.join(directory, destination.name))
        except TokenizerError as error:
            problem = str(error).replace(directory + os.sep, "").rpartition("; ")[0] or error
            raise TokenizerError(f"the result would not load ({problem}); choose another format") from None


def _lost_settings(source: Pipeline, result: Pipeline, destination: Destination) -> list[str]:
    roles = [role.upper() for role in _SHOWN_ROLES if source.role_id(role) not in (None, result.role_id(role))]
    lost = [f"which token is {' or '.join(roles)}"] * bool(roles)
    if source.definition.settings.get("chat_template") and not format_named(destination.format).holds_settings:
        lost.append("the chat template")
    if not lost:
        return []
    remedy = "a directory as DEST keeps that" if destination.name else "a role needs a --special token"
    return [f"{destination.name or destination.directory} has no place for {', nor for '.join(lost)}; {remedy}"]
