"""Which file of a model directory holds its vocabulary, and whether tokcli can run the directory's class.

Some models bring their own tokenizer code. tokcli never runs it, and it may add tokens that no file mentions.
"""

import os
import re
from dataclasses import replace

from tokcli.core.errors import TokenizerError, flag, quote, stop
from tokcli.engine.pipeline.definition import FILE_TEMPLATE, Definition
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.post_processors import Inserted, Slot, template_of
from tokcli.formats.class_pipelines import with_components
from tokcli.formats.companion import SUFFIX
from tokcli.formats.hf_classes import NEEDS, class_named, short_name
from tokcli.formats.hf_config import Config
from tokcli.formats.registry import format_of_file
from tokcli.formats.text_files import naming
from tokcli.storage import files

# A file with such a name is a tokenizer, whatever it holds, so that a damaged one is reported as damaged.
_USUAL_NAME = re.compile(r".*\.(model(\.v\w+)?|gguf|tiktoken)|tekken.*\.json|dict\.txt")
_SELF_EVIDENT = ("gguf", "sentencepiece", "tiktoken", "tekken")
_RUN_BY_CLASSES = ("sentencepiece.bpe.model", "sentence.bpe.model", "spiece.model", "spm.model")
_MOST_FILES = 100  # a directory of more is no model's, and is not searched by content


def listing(directory: str) -> list[str]:
    try:
        return [name for name in files.list_directory(directory) if not name.endswith(SUFFIX)]
    except OSError as error:
        raise TokenizerError(f"{directory}: {error.strerror}; check its permissions") from None


def vocabulary_files(directory: str, names: list[str], config: Config) -> list[str]:
    """Return the files that may hold the vocabulary: the class's own, else the likeliest kind that is there."""

    def kind(name: str) -> str | None:
        return format_of_file(os.path.join(directory, name))

    if config.known_class and config.known_class.file in names:
        return [config.known_class.file]
    codes = (name for name in names if re.fullmatch(r"(?:.*\.)?codes.*", name) and kind(name) == "vocab-merges")
    if bare := ("merges.txt" if "merges.txt" in names else next(codes, "vocab.txt" if "vocab.txt" in names else None)):
        return [bare]
    usual = [name for name in names if _USUAL_NAME.fullmatch(name)]
    return usual or [name for name in names if len(names) <= _MOST_FILES and kind(name) in _SELF_EVIDENT]


def refuse_python_class(directory: str, config: Config, names: list[str]) -> None:
    """Refuse the classes that first change the text in a way that none of their files describes."""
    segmenter = config.settings.get("word_tokenizer_type")
    name = "BertJapaneseTokenizer" if segmenter else config.class_name
    if needs := NEEDS.get(short_name(name)):
        needs = f"the word segmenter {quote(segmenter)}" if segmenter else needs
        bare = next((file for file in ("tokenizer.json", "vocab.txt") if file in names), None)
        way = (
            f"name {os.path.join(directory, bare)}" + f" with a {flag('--preset')}" * (bare == "vocab.txt")
            if bare
            else None
        )
        remedy = f"use transformers, or {way} to run that file alone" if way else "use transformers for this model"
        raise TokenizerError(f"{directory}: its class {name} needs {needs}, which tokcli lacks; {remedy}")


def require_class(directory: str, config: Config, file: str) -> None:
    """Several classes use these names for a SentencePiece model, and each gives it other ids or another template."""
    is_users_own = file == "spm.model" and config.is_empty  # This is also a usual name for a model that has no class.
    if file in _RUN_BY_CLASSES and not (config.class_name or config.model_type or is_users_own):
        stop(
            f"{directory}: nothing names the class that runs {file}, which may move its ids and add tokens; "
            f"add the model's config.json, or name {os.path.join(directory, file)} to run that file alone",
            TokenizerError,
        )


def class_refusal(directory: str, config: Config, file: str | None) -> TokenizerError:
    """`file` is one that tokcli can run by itself."""
    what = (
        f"the class {quote(config.class_name)}" if config.class_name else f"the model type {quote(config.model_type)}"
    )
    if file is None:
        return TokenizerError(
            f"{directory}: tokcli cannot run {what} from these files; use transformers for this model"
        )
    return TokenizerError(
        f"{directory}: tokcli cannot run {what} without a tokenizer.json, and it may give other ids than {file} does; "
        f"name {os.path.join(directory, file)} to run that file alone"
    )


def with_own_prefix(definition: Definition, directory: str) -> Definition:
    """Put before each text what the model's own code does, unless the files have settled that."""
    settings = definition.settings
    known = class_named(name := settings.get("tokenizer_class"))
    if settings.get("add_bos_token") is False:
        return definition
    with naming(directory):
        pipeline = Pipeline(definition)
    before, after = pipeline.template.around(True)
    if known and not before:
        prefix = [_inserted(pipeline, token, directory) for token in known.own_prefix]
        ending = [Inserted(id_, pipeline.tokens[id_], 0) for id_ in after]
        template = template_of([*prefix, Slot(0, 0), *ending], [*prefix, Slot(0, 0), Slot(1, 0), *ending])
        settings = settings | {FILE_TEMPLATE: pipeline.components["post_processor"]}
        return replace(with_components(definition, post_processor=template), settings=settings)
    if not (before or after):
        stop(
            f"{directory}: its class {quote(name)} is the model's own code, which may add tokens that tokenizer.json "
            f"does not; name {os.path.join(directory, 'tokenizer.json')} to run that file alone, with "
            f"{flag('--bos', True)} if need be",
            TokenizerError,
        )
    return definition


def _inserted(pipeline: Pipeline, token: str, directory: str) -> Inserted:
    if (id_ := pipeline.token_to_id(token)) is None:
        raise TokenizerError(
            f"{directory}: its class puts {token} before each text, and no file has that token; "
            "download the model's tokenizer_config.json"
        )
    return Inserted(id_, token, 0)
