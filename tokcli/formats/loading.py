"""From what a user names (a file, a model directory, a Hub model) to a tokenizer."""

import os
import re
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from tokcli.core.errors import InputError, TokenizerError, UsageError, flag, quote, require_choice
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.presets import READABLE
from tokcli.formats.class_pipelines import with_bos_and_eos, with_switches
from tokcli.formats.hf_classes import WITH_LANGUAGE_TOKENS, class_named, family_of
from tokcli.formats.hf_config import Config, own_classes, read_config
from tokcli.formats.languages import target_side, with_language, with_language_token
from tokcli.formats.registry import FILE_SUFFIXES, foreign_format, format_of, format_of_file, is_gguf, tokenizer_format
from tokcli.formats.text_files import directory_of, naming, read_whole
from tokcli.storage import files
from tokcli.storage.urls import is_url, shown

__all__ = ["load_pipeline", "target_side", "with_language"]

_HUB_NAME = r"(?a)(\w[\w.-]*/)*\w[\w.-]*(@\S+)?"


class _Hints(NamedTuple):
    """What a user says about files that are not a whole tokenizer."""

    preset: str | None
    pattern: str | None
    vocab: str | None

    def refuse(self, path: str, but: Collection[str] = ()) -> None:
        if any(value for name, value in self._asdict().items() if name not in but):
            raise UsageError(
                f"{path} is a whole tokenizer; {flag('--preset')}, {flag('--pattern')} and {flag('--vocab')} are for "
                "bare merges and ranks"
            )


def load_pipeline(
    name: str,
    *,
    preset: str | None = None,
    pattern: str | None = None,
    vocab: str | None = None,
    lang: str | None = None,
    literal_special: bool = False,
    as_target: bool = False,
) -> Pipeline:
    """With `as_target`, return the pipeline for the target side of a pair, whose language `lang` then is."""
    if not name:
        raise UsageError("the tokenizer's name is empty; give a file, a model directory or a Hub name")
    if preset:
        require_choice("preset", preset, READABLE)
    name = _located(name) if is_url(name) else name
    hints, source_lang = _Hints(preset, pattern, vocab), None if as_target else lang
    definition = _read(name, hints, source_lang)
    definition = with_language(definition, source_lang, name)
    if as_target and lang:  # This tokenizer has no source side, whose language could have been forgotten.
        definition = replace(definition, lang=lang)
    with naming(os.path.join(name, "tokenizer.json") if files.is_directory(name) else name):
        pipeline = Pipeline(definition, literal_special=literal_special)
    return target_side(pipeline, lang) if as_target else pipeline


def _located(url: str) -> str:
    """Check a URL, or return the Hub name that it stands for, whose files are kept in the Hub's cache."""
    path = url.removeprefix("hf://").removeprefix("models/")
    if url.startswith("hf://") and re.fullmatch(r"[^/]+/[^/]+/?", path) and not files.exists(path.partition("@")[0]):
        return path.rstrip("/")
    try:
        files.store_of(url).named_by(url)
    except InputError as error:
        raise TokenizerError(str(error)) from None
    return url


def _read(name: str, hints: _Hints, lang: str | None) -> Definition:
    if not files.exists(name):
        from tokcli.formats.openai import encoding_named

        if "/" not in name and not name.lower().endswith(FILE_SUFFIXES) and (encoding := encoding_named(name)):
            from tokcli.formats.openai import ranks_of
            from tokcli.formats.tiktoken import read_tiktoken

            hints.refuse(name, but=("preset", "pattern"))
            return read_tiktoken(name, ranks_of(encoding), hints.preset, hints.pattern, known=encoding)
        directory = fetch_directory(name)
        try:
            return _read(directory, hints, lang)
        except TokenizerError as error:  # the path in the cache stays only where it is part of the remedy
            raise TokenizerError(str(error).replace(directory.rstrip(os.sep), name, 1)) from None
    is_directory = files.is_directory(name)
    definition = _read_directory(name, hints) if is_directory else _read_file(name, hints)
    if hints.preset or hints.pattern or (os.path.basename(name) == "tokenizer.json" and not is_directory):
        return definition
    class_name = definition.settings.get("tokenizer_class")
    family, known, own = family_of(class_name), class_named(class_name), own_classes(definition.settings)
    # A fast class runs the tokenizer.json, whose template says what it adds.
    if known.own_prefix if known else class_name in own and not any(one.endswith("Fast") for one in own):
        from tokcli.formats.directory import with_own_prefix

        definition = with_own_prefix(definition, name)
    if family == "whisper" and files.is_file(spellings := os.path.join(name, "normalizer.json")):
        definition = replace(definition, files=(("normalizer.json", read_whole(spellings)),))
    if family in WITH_LANGUAGE_TOKENS:
        with naming(name):
            return with_language_token(definition, lang)
    return definition


def fetch_directory(name: str) -> str:
    is_beside_local_files = "/" in name and files.is_directory(name.partition("/")[0])
    try:
        # A name with a file's suffix is a mistyped path, which gets its own message and no request.
        if re.fullmatch(_HUB_NAME, name) and not name.lower().endswith(FILE_SUFFIXES):
            from tokcli.formats.hub_cache import recorded_directory

            if directory := recorded_directory(name):
                return directory
            from tokcli.formats.hub import fetch

            return fetch(name)
    except TokenizerError:
        if not is_beside_local_files:
            raise
    import difflib

    directory, base = os.path.split(name.rstrip("/"))
    neighbours = files.list_directory(directory or ".") if files.is_directory(directory or ".") else []
    close = difflib.get_close_matches(base, neighbours, n=1, cutoff=0.8)
    remedy = f"did you mean {os.path.join(directory, close[0])}?" if close else "check the path"
    raise TokenizerError(f"{name}: no such file or directory; {remedy}")


def _read_directory(directory: str, hints: _Hints) -> Definition:
    from tokcli.formats.directory import class_refusal, listing, refuse_python_class, vocabulary_files

    names, config = listing(directory), read_config(directory)
    if not (hints.preset or hints.pattern):
        refuse_python_class(directory, config, names)
    is_marian = config.family == "marian" or (not config.class_name and "target.spm" in names)
    if is_marian and "source.spm" in names:
        from tokcli.formats.from_sentencepiece import read_marian

        hints.refuse(directory)
        return read_marian(directory, replace(config, class_name="MarianTokenizer"))
    if "tokenizer.json" in names:
        whole = os.path.join(directory, "tokenizer.json")
        definition = _read_as("hf", whole, hints)
        with naming(whole):
            return with_switches(config.with_class_roles(definition).apply(definition), config)
    if config.family == "byt5":
        from tokcli.formats.from_sentencepiece import byt5_definition

        hints.refuse(directory)
        with naming(directory):
            return byt5_definition(config)
    found = vocabulary_files(directory, names, config)
    kinds = [format_of_file(os.path.join(directory, name)) for name in found]
    if hints.vocab and found != ["merges.txt"] and kinds != ["vocab-merges"]:
        return _read_as("vocab-txt", hints.vocab, hints._replace(vocab=None))
    if len(found) > 1:
        raise TokenizerError(f"{directory} has several tokenizers, {quote(found, 100)}; name one of them")
    if found:
        return _read_with_config(directory, found[0], config, hints)
    if config.known_class:
        problem = f"has no tokenizer.json, nor the {config.known_class.file} that {config.class_name} needs"
        raise TokenizerError(f"{directory} {problem}; download it, or name the directory that has it")
    if config.class_name:
        raise class_refusal(directory, config, None)
    others = ((name, foreign_format(os.path.join(directory, name))) for name in names if "vocab" in name)
    if foreign := next((f"{name} is {kind}" for name, kind in others if kind), None):
        raise TokenizerError(f"{directory}: {foreign}, which tokcli does not read; use the model's own library")
    raise TokenizerError(
        f"{directory} has no tokenizer.json, nor other tokenizer files; name a model directory or a tokenizer file"
    )


def _read_with_config(directory: str, name: str, config: Config, hints: _Hints) -> Definition:
    """Read the file of a directory's vocabulary, as the directory's class runs it."""
    from tokcli.formats.directory import class_refusal, require_class

    path = os.path.join(directory, name)
    kind = format_of_file(path)
    if kind and (name in ("merges.txt", "vocab.txt") or kind == "vocab-merges"):
        return _read_as("vocab-txt" if name == "vocab.txt" else "vocab-merges", path, hints)
    require_class(directory, config, name)
    if config.is_empty and not config.model_type:
        return config.describe(_read_file(path, hints))
    if kind == "tiktoken":
        from tokcli.formats.tiktoken import read_tiktoken

        return read_tiktoken(path, read_whole(path), hints.preset, hints.pattern, config)
    if kind == "tekken":
        return with_bos_and_eos(
            config.apply(replace(_read_file(path, hints), dialect=None, departs_from_class=True)), config, adds_bos=True
        )
    if kind != "sentencepiece":
        return _read_file(path, hints)
    from tokcli.formats.from_sentencepiece import FAMILIES, from_sentencepiece

    hints.refuse(path)
    if (config.class_name or config.model_type) and config.family not in FAMILIES:
        raise class_refusal(directory, config, name)
    data = read_whole(path)
    with naming(path):
        return from_sentencepiece(data, config)


def _read_file(path: str, hints: _Hints) -> Definition:
    if is_gguf(path):  # Its weights are never read.
        return _read_as("gguf", path, hints, b"")
    if foreign := foreign_format(path):
        raise TokenizerError(f"{path} is {foreign}, which tokcli does not read; name a tokenizer file or its directory")
    data, base = read_whole(path), os.path.basename(shown(path))
    name = format_of(base, data)
    is_bare = "vocab" in tokenizer_format(name).takes
    if base.lower().endswith((".gguf", ".model")) and is_bare and (name == "vocab-txt" or b"\0" in data):
        raise TokenizerError(f"{path}: this is neither a GGUF file nor a SentencePiece model; download it again")
    definition = _read_as(name, path, hints, data)
    if (name, base) != ("hf", "tokenizer.json"):
        return definition
    # The ids are those of the file alone, but it cannot say which token has which role.
    return read_config(directory_of(path)).with_class_roles(definition).describe(definition)


def _read_as(name: str, path: str, hints: _Hints, data: bytes | None = None) -> Definition:
    """A reader that takes the path names the file in its own errors."""
    format_ = tokenizer_format(name)
    known = {"path": path, "data": read_whole(path) if data is None else data, **hints._asdict()}
    hints.refuse(path, but=format_.takes)
    assert format_.read
    with nullcontext() if "path" in format_.takes else naming(path):
        return format_.read(**{key: known[key] for key in format_.takes})
