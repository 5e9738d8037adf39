"""From what a user names (a file, a model directory, a Hub model) to a tokenizer."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from tokcli.errors import TokenizerError, UsageError, quote, require_choice
from tokcli.formats.detection import format_of, is_gguf
from tokcli.formats.hf.config import read_config
from tokcli.formats.hf.tokenizer_json import read_tokenizer_json
from tokcli.formats.text_files import naming, read_utf8
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.presets import READABLE
from tokcli.storage import files

_OTHER_SUFFIXES = (".model", ".gguf", ".tiktoken")
_HUB_NAME = r"(?a)(\w[\w.-]*/)?\w[\w.-]*(@\S+)?"


class _Hints(NamedTuple):
    """What a user says about files that are not a whole tokenizer."""

    preset: str | None
    pattern: str | None
    vocab: str | None


def load_pipeline(
    name: str,
    *,
    preset: str | None = None,
    pattern: str | None = None,
    vocab: str | None = None,
    lang: str | None = None,
    literal_special: bool = False,
) -> Pipeline:
    if not name:
        raise UsageError("the tokenizer's name is empty; give a file, a model directory or a Hub name")
    if preset:
        require_choice("preset", preset, READABLE)
    hints = _Hints(preset, pattern, vocab)
    path = name if files.exists(name) else _fetch(name)
    definition = _read_directory(path, hints) if files.is_directory(path) else _read_file(path, hints)
    definition = with_language(definition, lang, name)
    with naming(os.path.join(name, "tokenizer.json") if files.is_directory(name) else name):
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
    is_beside_local_files = files.is_directory(os.path.dirname(name))
    try:
        # A name with a file's suffix is a mistyped path, which gets its own message and no request.
        if re.fullmatch(_HUB_NAME, name) and not name.lower().endswith((".json", ".txt", *_OTHER_SUFFIXES)):
            from tokcli.formats.hf.hub import fetch

            return fetch(name)
    except TokenizerError:
        if not is_beside_local_files:
            raise
    import difflib

    directory, base = os.path.split(name.rstrip("/"))
    neighbours = files.list_directory(directory or ".") if files.is_directory(directory or ".") else []
    close = difflib.get_close_matches(base, neighbours, n=1, cutoff=0.8)
    remedy = f"did you mean {os.path.join(directory, close[0])}?" if close else "check the path of the tokenizer"
    raise TokenizerError(f"{name}: no such file or directory; {remedy}")


def _read_directory(directory: str, hints: _Hints) -> Definition:
    def find(*patterns: str) -> str | None:
        found = (name for pattern in patterns for name in names if re.fullmatch(pattern, name))
        return next((os.path.join(directory, name) for name in found), None)

    try:
        names = sorted(name for name in files.list_directory(directory) if not name.endswith(".tokcli.json"))
    except OSError as error:
        raise TokenizerError(f"{directory}: {error.strerror}; check its permissions") from None
    if whole := find(r"tokenizer\.json"):
        return read_config(directory).apply(_read_whole(whole, _read_bytes(whole), hints))
    merges = find(r"merges\.txt", r"(?:.*\.)?codes.*")
    if main := merges or (hints.vocab or find(r"vocab\.txt")):
        return _read_bare(
            main, _read_bytes(main), hints if merges else hints._replace(vocab=None), has_merges=bool(merges)
        )
    others = [name for name in names if name.endswith(_OTHER_SUFFIXES) or name == "dict.txt"]
    if len(others) != 1:
        problem = (
            f"has several tokenizers, {quote(others, 100)}"
            if others
            else "has no tokenizer.json, nor other tokenizer files"
        )
        raise TokenizerError(f"{directory} {problem}; name a model directory or a tokenizer file")
    from tokcli.formats.hf.assemble import with_config

    return with_config(_read_file(os.path.join(directory, others[0]), hints), directory, others[0])


def _read_bytes(path: str) -> bytes:
    with naming(path):
        data = read_utf8(path)
        if not data or data.isspace():
            raise TokenizerError("the file is empty; download or train it again")
        return data


def _read_file(path: str, hints: _Hints) -> Definition:
    directory, base = os.path.split(path)
    if is_gguf(path):
        from tokcli.formats.gguf.reader import read_gguf

        _refuse_hints(path, hints.vocab)
        with naming(path):
            return read_gguf(path, hints.preset, hints.pattern)
    data = _read_bytes(path)
    format_ = format_of(base, data)
    if format_ == "whole":
        definition = _read_whole(path, data, hints)
        if base != "tokenizer.json":
            return definition
        # The ids are those of the file alone, but it cannot say which token has which role.
        config = read_config(directory)
        return replace(definition, roles=definition.roles | config.roles, settings=config.settings)
    if format_ == "sentencepiece":
        from tokcli.formats.sentencepiece.model_file import read_sentencepiece

        _refuse_hints(path, *hints)
        with naming(path):
            return read_sentencepiece(data)
    if format_ == "tiktoken":
        from tokcli.formats.tiktoken.ranks import read_tiktoken

        _refuse_hints(path, hints.vocab)
        return read_tiktoken(path, data, hints.preset, hints.pattern)
    if format_ == "fairseq":
        from tokcli.formats.codes.fairseq import fairseq_definition

        _refuse_hints(path, *hints)
        return fairseq_definition(path, data)
    if base.lower().endswith((".gguf", ".model")) and (format_ == "vocab-txt" or b"\0" in data):
        raise TokenizerError(f"{path}: this is neither a GGUF file nor a SentencePiece model; download it again")
    if format_ != "vocab-json":
        return _read_bare(path, data, hints, has_merges=format_ == "merges")
    merges = os.path.join(directory, "merges.txt")
    if not files.is_file(merges):
        raise TokenizerError(f"{path} has no merges.txt beside it; name the merges, and give this file as --vocab")
    return _read_bare(merges, _read_bytes(merges), hints._replace(vocab=path), has_merges=True)


def _refuse_hints(path: str, *hints: str | None) -> None:
    if any(hints):
        raise UsageError(f"{path} is a whole tokenizer; --preset, --pattern and --vocab are for bare merges and ranks")


def _read_whole(path: str, data: bytes, hints: _Hints) -> Definition:
    _refuse_hints(path, *hints)
    with naming(path):
        return read_tokenizer_json(data)


def _read_bare(path: str, data: bytes, hints: _Hints, *, has_merges: bool) -> Definition:
    """Merges with their vocabulary, or a vocab.txt."""
    from tokcli.formats.companion import SUFFIX, read_companion
    from tokcli.formats.hf.assemble import assemble
    from tokcli.formats.hf.bare_files import read_merges
    from tokcli.formats.hf.vocab_files import read_with_companion

    merges = read_merges(path, data) if has_merges else None
    if not (hints.preset or hints.pattern) and (companion := read_companion(path, data)):
        with naming(path + SUFFIX):
            return read_with_companion(path, merges, hints.vocab, companion)
    return assemble(hints.vocab or _vocab_beside(path) if merges else path, merges, hints.preset, hints.pattern)


def _vocab_beside(merges: str) -> str | None:
    directory, base = os.path.split(merges)
    names = (
        base.replace("codes", "vocab"),
        base.replace("merges.txt", "vocab.json"),
        "vocab.json",
        "encoder.json",
    )
    paths = (os.path.join(directory, name) for name in names if name != base)
    return next(filter(files.is_file, paths), None)
