"""From what a user names (a file, a model directory, a Hub model) to a tokenizer."""

import os
import re
from dataclasses import replace

from tokcli.errors import TokenizerError, UsageError, require_choice
from tokcli.formats.config import read_config
from tokcli.formats.text_files import naming, read_utf8
from tokcli.formats.tokenizer_json import parse_document, read_definition
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import Pipeline

_BINARY_SUFFIXES = (".model", ".gguf", ".tiktoken")
_HUB_NAME = r"(?a)(\w[\w.-]*/)?\w[\w.-]*(@\S+)?"


def load_pipeline(
    name: str,
    *,
    preset: str | None = None,
    vocab: str | None = None,
    lang: str | None = None,
    literal_special: bool = False,
) -> Pipeline:
    if not name:
        raise UsageError("the tokenizer's name is empty; give a file, a model directory or a Hub name")
    path = name if os.path.exists(name) else _fetch(name)
    definition = _read_directory(path, preset, vocab) if os.path.isdir(path) else _read_file(path, preset, vocab)
    definition = with_language(definition, lang, name)
    with naming(os.path.join(name, "tokenizer.json") if os.path.isdir(name) else name):
        return Pipeline(definition, literal_special=literal_special)


def with_language(definition: Definition, lang: str | None, name: str) -> Definition:
    if not definition.segmenter:
        if lang:
            raise UsageError(f"--lang applies only to XLM tokenizers, and {name} is not one; leave it out")
        return definition
    from tokcli.pipeline.moses import Moses

    assert isinstance(definition.segmenter, Moses)
    moses = replace(definition.segmenter, lang=lang or definition.segmenter.lang)
    moses.check()
    return replace(definition, segmenter=moses)


def _fetch(name: str) -> str:
    is_beside_local_files = os.path.isdir(os.path.dirname(name))
    try:
        # A name with a file's suffix is a mistyped path, which gets its own message and no request.
        if re.fullmatch(_HUB_NAME, name) and not name.lower().endswith((".json", ".txt", *_BINARY_SUFFIXES)):
            from tokcli.formats.hub import fetch

            return fetch(name)
    except TokenizerError:
        if not is_beside_local_files:
            raise
    import difflib

    directory, base = os.path.split(name.rstrip("/"))
    neighbours = os.listdir(directory or ".") if os.path.isdir(directory or ".") else []
    close = difflib.get_close_matches(base, neighbours, n=1, cutoff=0.8)
    remedy = f"did you mean {os.path.join(directory, close[0])}?" if close else "check the path of the tokenizer"
    raise TokenizerError(f"{name}: no such file or directory; {remedy}")


def _read_directory(directory: str, preset: str | None, vocab: str | None) -> Definition:
    def find(*patterns: str) -> str | None:
        found = (name for pattern in patterns for name in names if re.fullmatch(pattern, name))
        return next((os.path.join(directory, name) for name in found), None)

    try:
        names = sorted(os.listdir(directory))
    except OSError as error:
        raise TokenizerError(f"{directory}: {error.strerror}; check its permissions") from None
    if whole := find(r"tokenizer\.json"):
        return read_config(directory).apply(_read_whole(whole, _read_bytes(whole), preset, vocab))
    merges = find(r"merges\.txt", r"(?:.*\.)?codes.*")
    vocab = vocab or (_vocab_beside(merges) if merges else find(r"vocab\.txt"))
    if not vocab:
        raise TokenizerError(
            f"{directory} has neither tokenizer.json, nor both vocab.json and merges.txt, nor vocab.txt; "
            "name a model directory or a tokenizer file"
        )
    return _assemble(vocab, merges, preset)


def _read_bytes(path: str) -> bytes:
    with naming(path):
        if path.lower().endswith(_BINARY_SUFFIXES):
            raise TokenizerError("tokcli does not read this format; name the model's tokenizer.json")
        data = read_utf8(path)
        if not data or data.isspace():
            raise TokenizerError("the file is empty; download or train it again")
        return data


def _read_file(path: str, preset: str | None, vocab: str | None) -> Definition:
    directory, base = os.path.split(path)
    data = _read_bytes(path)
    is_json = base.lower().endswith(".json") or re.match(rb'\s*\{\s*"', data)
    if (is_json and not re.fullmatch(r".*vocab.*\.json|encoder\.json", base)) or re.search(rb'"model"\s*:\s*\{', data):
        definition = _read_whole(path, data, preset, vocab)
        if base != "tokenizer.json":
            return definition
        # The ids are those of the file alone, but it cannot say which token has which role.
        config = read_config(directory)
        return replace(definition, roles=definition.roles | config.roles, settings=config.settings)
    if is_json:
        merges = os.path.join(directory, "merges.txt")
        if not os.path.isfile(merges):
            raise TokenizerError(f"{path} has no merges.txt beside it; name the merges, and give this file as --vocab")
        return _assemble(path, merges, preset)
    if not re.match(rb"#version|\S+ \S+( [0-9]+)?\r?\n", data):
        return _assemble(path, None, preset)
    vocab = vocab or _vocab_beside(path)
    if not vocab:
        raise TokenizerError(f"{path} is half of a tokenizer; give the merges as -t and the vocabulary as --vocab")
    return _assemble(vocab, path, preset)


def _read_whole(path: str, data: bytes, preset: str | None, vocab: str | None) -> Definition:
    if preset or vocab:
        raise UsageError(f"{path} is a whole tokenizer; --preset and --vocab are for bare merges and vocabularies")
    with naming(path):
        return read_definition(parse_document(data))


def _vocab_beside(merges: str) -> str | None:
    directory, base = os.path.split(merges)
    names = (
        base.replace("codes", "vocab"),
        base.replace("merges.txt", "vocab.json"),
        "vocab.json",
        "encoder.json",
    )
    paths = (os.path.join(directory, name) for name in names if name != base)
    return next(filter(os.path.isfile, paths), None)


def _assemble(vocab: str, merges: str | None, preset: str | None) -> Definition:
    from tokcli.formats.assemble import assemble
    from tokcli.pipeline.presets import READABLE

    if preset:
        require_choice("preset", preset, READABLE)
    return assemble(vocab, merges, preset)
