"""Saving a tokenizer. A conversion is first proved: it is written aside, loaded, and compared with its source.

What is in the directory already is looked at first, since the new files may clash with it.
"""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tokcli.core.background import Background
from tokcli.core.errors import (
    OutputError,
    TokcliError,
    TokenizerError,
    UsageError,
    flag,
    logging_warnings,
    note,
    quote,
    stop,
    stop_if_strict,
    warn,
)
from tokcli.core.progress import Progress, no_progress
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.pipeline.definition import LISTED_TOKENS
from tokcli.engine.pipeline.pipeline import ROLES, Pipeline
from tokcli.engine.pipeline.spec import Json
from tokcli.formats.class_pipelines import forced_class_problem
from tokcli.formats.companion import SUFFIX, id_map_path
from tokcli.formats.fingerprint import fingerprint
from tokcli.formats.gguf import read_metadata
from tokcli.formats.hf_config import CHATML, CHATML_MARKERS, TEMPLATE_DIRECTORY, read_config, read_model_type
from tokcli.formats.loading import load_pipeline
from tokcli.formats.model_directory import directory_files
from tokcli.formats.registry import Destination, Export, Format, implied_format, is_gguf, kind_of, tokenizer_format
from tokcli.formats.tokenizer_json import SPLIT_SPECIALS, tokenizer_json
from tokcli.storage import files
from tokcli.storage.local import reporting_failure
from tokcli.storage.output import (
    FileWriter,
    atomic_output,
    check_writable,
    make_directories,
    names_directory,
    pending_file,
    remove_partial_files,
)

if TYPE_CHECKING:
    from tokcli.formats.safetensors import Rewritten

ModelFiles = Mapping[str, "bytes | Rewritten"]  # by their names in the directory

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

_STOP_CONFIG = re.compile(rb'\{"eos_token_id": [^:]*\}\n')  # as it is written here

RECORD_FORMAT, RECORD_VERSION = "tokcli-training", 1
_MODEL_TAG = "model-"
_SHOWN_ROLES = ("bos", "eos", "pad")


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
    if (format_ := _other_format(path)) and (obstacle := _obstacle(pipeline, tokenizer_format(format_))):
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


def save(
    pipeline: Pipeline,
    path: str,
    companions: dict[str, bytes] | None = None,
    record: Json | None = None,
    model: ModelFiles | None = None,
    progress: Progress = no_progress,
) -> None:
    """A format other than HF's is proved as `convert` proves it, and is refused if it would change any id.

    A directory also gets the `record` of its training, and the files of a `model`.
    """
    if model:
        check_model_target(path)
    elif record and names_directory(path):
        pipeline = with_chatml(pipeline)
    check_target(pipeline, path, [role for role in ROLES if record and f"{role}_token" in record["settings"]])
    if format_ := _other_format(path):
        _save_proved(pipeline, Destination.of(path, format_), companions or {})
        return
    if (dialect := pipeline.definition.dialect) and not dialect.is_slight:
        warn("HF runs this vocabulary a little differently from its own library; tokcli convert shows where")
    if names_directory(path):
        contents = {os.path.join(path, name): content for name, content in directory_files(pipeline).items()}
        contents |= {} if model else stop_config(pipeline, path)
        if record:
            contents[os.path.join(path, "training.json")] = _record_json(pipeline, record)
    else:
        contents = {path: tokenizer_json(pipeline)}
        has_config = LISTED_TOKENS in pipeline.definition.settings
        if has_config and (problem := _lost_role(pipeline, _as_bare_json(pipeline), "eos", path)):
            warn(problem)
    contents |= companions or {}
    note_old_records(path, contents)
    if model:
        write_model(contents, model, path, progress)
    else:
        write_files(contents, path if names_directory(path) else "")


def with_chatml(pipeline: Pipeline) -> Pipeline:
    """A vocabulary that is trained with ChatML's markers and no template is meant for ChatML."""
    definition, ids = pipeline.definition, [pipeline.token_to_id(marker) for marker in CHATML_MARKERS]
    if definition.settings.get("chat_template") or not all(id_ in pipeline.added for id_ in ids):
        return pipeline
    stops = tuple(dict.fromkeys(id_ for id_ in (ids[1], pipeline.role_id("eos")) if id_ is not None))
    return Pipeline(replace(definition, settings=definition.settings | {"chat_template": CHATML}, stop_ids=stops))


def stop_config(pipeline: Pipeline, directory: str) -> dict[str, bytes]:
    """Return a generation config, where a model has to stop at more than its EOS. A model's own is never replaced."""
    path, eos = os.path.join(directory, "generation_config.json"), pipeline.role_id("eos")
    stops = list(pipeline.definition.stop_ids or [eos])
    is_wanted = _STOP_CONFIG.fullmatch(files.read_start(path, 1 << 12)) if files.is_file(path) else stops != [eos]
    return (
        {path: json.dumps({"eos_token_id": None if stops == [None] else stops}).encode() + b"\n"} if is_wanted else {}
    )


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


def check_model_target(path: str) -> None:
    """Old files among the new would make a model that is neither, and the source itself must stay as it is."""
    if not names_directory(path):
        raise UsageError(f"{flag('--with-weights', True)} writes a model's directory; end {path} with a /")
    with reporting_failure(path):
        names = files.names_under(path) if files.is_directory(path) else []
    if names:
        raise OutputError(f"{path} holds {names[0]} already; write the model to a new or an empty directory")


def write_model(tokenizer: dict[str, bytes], model: ModelFiles, directory: str, progress: Progress) -> None:
    """No file takes its name until all are on the disk, and the config, without which nothing loads, comes last."""
    paths = {os.path.join(directory, name): content for name, content in model.items()} | tokenizer
    store, config, pending = files.store_of(directory), os.path.join(directory, "config.json"), {}
    total, done = sum(len(one) if isinstance(one, bytes) else one.size for one in paths.values()), 0
    with contextlib.ExitStack() as undoing:
        for folder in sorted({os.path.dirname(path) for path in paths}):
            if not store.is_directory(folder):
                store.make_directories(folder)
                undoing.callback(store.remove_directory, folder, only_if_empty=True)
            elif not store.is_remote:
                remove_partial_files(folder, _MODEL_TAG)  # A killed run may have left gigabytes.
        for path, content in paths.items():
            pending[path] = file = pending_file(path, _MODEL_TAG + os.urandom(6).hex())
            undoing.callback(file.discard)
            with Background(2) as background:
                writer = FileWriter(file, background)
                for block in [content] if isinstance(content, bytes) else content:
                    writer.write(block)
                    progress("writing", done := min(done + len(block), total), total)
                writer.wait()
            file.close()
        stop_if_strict()
        for path in sorted(paths, key=config.__eq__):
            undoing.callback(store.remove, path)
            store.move(pending[path].destination, path)
        store.sync_directory(directory)
        undoing.pop_all()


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
            f"{destination.path(destination.name)} was not written, since {'; '.join(proof.problems)}. Name a .json "
            f"file or a directory, which convert with {flag('--allow-lossy', True)} can then convert"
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
        lost += export.notes or [f"{destination.name} has no place for the post-processor"]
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
    if source.definition.settings.get("chat_template") and not tokenizer_format(destination.format).holds_settings:
        lost.append("the chat template")
    if not lost:
        return []
    remedy = "a directory as DEST keeps that" if destination.name else f"a role needs a {flag('--special')} token"
    return [f"{destination.name or destination.directory} has no place for {', nor for '.join(lost)}; {remedy}"]
