"""Vocabularies and merges in files of their own: vocab.json, vocab.txt, merges.txt, and codes.

They hold no split rule, so a companion or a preset supplies it. The codes of subword-nmt and fastBPE are merges over
characters, with </w> for a word's end, and have no ids.
"""

import os
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import orjson

from tokcli.core.errors import TokenizerError, flag, note, quote, stop
from tokcli.engine.models.base import Model
from tokcli.engine.models.bpe import WORD_END, Bpe, FastBpe
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.added_tokens import AddedToken
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.moses import Moses
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.presets import PRESETS, READABLE, Preset, bytes_split_by, split, wrapping
from tokcli.engine.pipeline.spec import Json, Spec, refuse
from tokcli.formats.class_pipelines import class_components, with_bos_and_eos, with_class_template, with_components
from tokcli.formats.companion import SUFFIX, companion_file, read_companion, with_companion
from tokcli.formats.directory import refuse_python_class
from tokcli.formats.hf_config import Config, read_config
from tokcli.formats.registry import (
    Export,
    Format,
    cannot_hold,
    filler,
    is_json,
    kind_of,
    splittable_merges,
    tokens_by_id,
)
from tokcli.formats.text_files import directory_of, naming, parse_json, read_utf8, read_whole, split_lines
from tokcli.formats.tokenizer_json import by_id, checked_merge_ids, checked_vocab, model_json, read_model
from tokcli.storage import files

_COUNTED_PIECE = re.compile(r"([^ ]+) [0-9]+")
_FAMILIES = ("bert", "clip", "gpt2", "mpnet", "qwen2", "roberta", "whisper", "xlm")
_PRESET_OF = {"mpnet": "bert", "whisper": "gpt2"}
# The CRC-32 of the first thousand merges.
_KNOWN_MERGES = {0x562466B7: "gpt2", 0xE3209583: "qwen2", 0xF50BADEF: "clip"}
_LATIN_1 = [chr(point) for point in (*range(0x21, 0x7F), *range(0xA1, 0x100))]


class _Merges(NamedTuple):
    """The lines of a file of merges."""

    path: str
    lines: list[str]
    header: str

    @property
    def have_counts(self) -> bool:
        return bool(self.lines) and self.lines[0].count(" ") == 2

    def place(self, index: int) -> str:
        return f"{self.path}: line {1 + bool(self.header) + index}"

    def pairs(self) -> list[tuple[str, str]]:
        """fastBPE's third field, the count, is left out."""
        fields = [line.strip(" ").split(" ") if " " in line.strip(" ") else line.split() for line in self.lines]
        fields = [list(filter(None, parts)) for parts in fields]  # only a space parts tokens, which may hold a tab
        for index, parts in enumerate(fields):
            if len(parts) not in (2, 3):
                refuse(self.place(index), f"{quote(self.lines[index])} is not two tokens")
        return [(parts[0], parts[1]) for parts in fields]


def _read_merges(path: str, data: bytes) -> _Merges:
    with naming(path):
        lines = split_lines(data)
    while lines and not lines[-1].strip():
        lines.pop()
    has_header = bool(lines) and lines[0].startswith("#version")  # any other line with a # is a merge
    return _Merges(path, lines[has_header:], lines[0].strip() if has_header else "")


def _read_vocab(path: str, *, specials: Sequence[str] = ()) -> dict[str, int]:
    """JSON, or a token on each line. With `specials`, which come first, the lines are fastBPE's: `piece@@ count`."""
    with naming(path):
        data = read_utf8(path)
        if is_json(path, data):
            return checked_vocab(Spec(parse_json(data), "").value, "")
        lines = split_lines(data)
        if not lines:
            raise TokenizerError("the file is empty; download it again")
        tokens = [*specials, *_counted_tokens(lines)] if specials else [line.rstrip(" \t") for line in lines]
        return {token: id_ for id_, token in enumerate(tokens)}


def _counted_tokens(lines: list[str]) -> list[str]:
    """We mark a word's last piece, where these files mark the others."""
    tokens = []
    for number, line in enumerate(lines, 1):
        match = _COUNTED_PIECE.fullmatch(line) or refuse(f"line {number}", f"{quote(line)} is not a piece and a count")
        tokens.append(match[1][:-2] if match[1].endswith("@@") else match[1] + WORD_END)
    return tokens


def _read_vocab_merges(path: str, data: bytes, **hints: str | None) -> Definition:
    return _read_bare(path, data, _read_merges(path, data), **hints)


def _read_vocab_txt(path: str, data: bytes, **hints: str | None) -> Definition:
    return _read_bare(path, data, None, **hints)


def _read_vocab_json(path: str, data: bytes, **hints: str | None) -> Definition:
    merges = os.path.join(directory_of(path), "merges.txt")
    if not files.is_file(merges):
        raise TokenizerError(
            f"{path} has no merges.txt beside it; name the merges, and give this file as {flag('--vocab')}"
        )
    return _read_vocab_merges(merges, read_whole(merges), **hints | {"vocab": path})


def _read_bare(
    path: str, data: bytes, merges: _Merges | None, preset: str | None, pattern: str | None, vocab: str | None
) -> Definition:
    if not (preset or pattern) and (companion := read_companion(path, data)):
        with naming(path + SUFFIX):
            return _read_with_companion(path, merges, vocab, companion)
    definition = _assemble(vocab or _vocab_beside(path) if merges else path, merges, preset, pattern)
    return replace(definition, departs_from_class=bool(preset or pattern))


def _vocab_beside(merges: str) -> str | None:
    directory, base = os.path.split(merges)
    names = (base.replace("codes", "vocab"), base.replace("merges.txt", "vocab.json"), "vocab.json", "encoder.json")
    paths = (os.path.join(directory, name) for name in names if name != base)
    return next(filter(files.is_file, paths), None)


def _read_with_companion(path: str, merges: _Merges | None, vocab_path: str | None, spec: Spec) -> Definition:
    if merges and "vocab" in spec.value:
        vocab, pairs = checked_vocab(spec.get("vocab", dict), "vocab"), list(dict.fromkeys(merges.pairs()))
        model = FastBpe(vocab, pairs, spec.optional("unk_token", str), ends_apart=_ends_apart(merges, pairs))
        return with_companion(model, spec)
    vocab = _read_vocab(vocab_path or (os.path.join(os.path.dirname(path), "vocab.json") if merges else path))
    if merges:
        _require_same_ids(vocab, spec)
    tables = {"vocab": vocab, "merges": merges.lines} if merges else {"vocab": vocab}
    return with_companion(read_model(Spec(spec.get("model", dict) | tables, "model")), spec)


def _require_same_ids(vocab: dict[str, int], spec: Spec) -> None:
    """The companion's checksum is of the merges, and says nothing of the vocabulary beside them."""
    taken = set(vocab.values())
    for token in spec.children("added_tokens"):
        content, id_ = token.get("content", str), token.get("id", int)
        if vocab.get(content) != id_ and (content in vocab or id_ in taken):
            stop(
                f"it gives {quote(content)} the id {id_}, and the vocabulary beside it does not, so the two may be "
                "of different tokenizers; write both again, or remove this file",
                TokenizerError,
            )
            return


def _assemble(
    vocab_path: str | None, merges: _Merges | None, preset_name: str | None, pattern: str | None
) -> Definition:
    directory = os.path.dirname(merges.path if merges else vocab_path or "")
    config = read_config(directory)
    if not (preset_name or pattern):
        refuse_python_class(directory or ".", config, [os.path.basename(vocab_path or "")])
    vocab = _read_vocab(vocab_path, specials=PRESETS["xlm"].specials if merges else ()) if vocab_path else {}
    is_counted = not str(vocab_path).lower().endswith(".json")
    family = preset_name or ("gpt2" if pattern else _family(directory, config, vocab, merges, is_counted))
    if merges and (family == "codes" or (family == "fastbpe" and not _has_every_token(vocab, merges))):
        return _read_codes(merges, vocab)
    if not vocab_path:
        assert merges
        raise TokenizerError(
            f"{merges.path} is half of a tokenizer; give the merges as {flag('-t')} and the vocabulary as "
            f"{flag('--vocab')}"
        )
    preset = PRESETS[family] if preset_name else _configured(family, config)
    if pattern:
        preset = replace(
            preset, components=preset.components | {"pre_tokenizer": bytes_split_by(pattern)["pre_tokenizer"]}
        )
    if (preset.model == "wordpiece") != (merges is None):
        needs = "takes no merges" if merges else "needs a merges file too"
        raise TokenizerError(f"{vocab_path}: this kind of tokenizer {needs}; choose another {flag('--preset')}")

    if family == config.family and not preset_name:
        config = config.with_class_roles()
    roles = preset.roles | config.roles
    definition = Definition(_model(preset, vocab, merges, roles), preset.components, roles=preset.roles)
    if preset.model == "fastbpe":
        lowercase = config.settings.get("do_lowercase_and_remove_accent", True)
        definition = replace(definition, segmenter=Moses(str(config.settings.get("moses_lang", "en")), bool(lowercase)))
    definition = config.apply(definition, preset.specials)
    with naming(vocab_path):
        if family == "mpnet":
            return with_class_template(definition, family)
        if family in ("gpt2", "qwen2") and not preset_name:
            return with_bos_and_eos(definition, config, adds_bos=False)
        if family == "roberta":  # the class goes by these two roles, which as a rule are BOS and EOS too
            roles |= {role: roles[other] for role, other in (("bos", "cls"), ("eos", "sep")) if roles.get(other)}
        return with_components(definition, post_processor=wrapping(preset, roles, Pipeline(definition).token_to_id))


def _model(preset: Preset, vocab: dict[str, int], merges: _Merges | None, roles: dict[str, str | None]) -> Model:
    if merges is None:
        return WordPiece(vocab, unk_token=roles["unk"] or "[UNK]", prefix="##", max_word_length=100)
    if preset.model == "fastbpe":
        return FastBpe(vocab, merges.pairs(), roles["unk"] or "<unk>")
    lines = [" ".join(pair) for pair in merges.pairs()] if merges.have_counts else merges.lines
    return Bpe(vocab, checked_merge_ids(vocab, lines, "", merges.place), **preset.model_options)


def _family(directory: str, config: Config, vocab: dict[str, int], merges: _Merges | None, is_counted: bool) -> str:
    declared = config.class_name or config.model_type
    if config.family in _FAMILIES:
        return str(config.family)
    if not declared and merges is None and {"[UNK]", "[CLS]", "[SEP]"} <= vocab.keys():
        return "bert-cased" if not config.settings and _has_capitals(vocab) else "bert"
    if not declared and merges:
        known = _KNOWN_MERGES.get(zlib.crc32("\n".join(merges.lines[:1000]).encode()))
        is_codes = merges.have_counts or any(WORD_END in line for line in merges.lines)
        if not known and is_codes and (not vocab or (merges.header and is_counted)):
            return "codes"
        if known or merges.have_counts or ("<special0>" in vocab and "a</w>" in vocab):
            return "roberta" if known == "gpt2" and vocab.get("<s>") == 0 else known or "xlm"
    if not vocab:
        return "gpt2"  # whichever it is, the vocabulary has to be asked for first
    what = "the class" if config.class_name else "the model type"
    problem = (
        f"tokcli cannot run {what} {quote(declared)} from these files" if declared else "nothing says how to split text"
    )
    raise TokenizerError(f"{directory or '.'}: {problem}; name the rule with {flag('--preset')} {'|'.join(READABLE)}")


def _has_every_token(vocab: dict[str, int], merges: _Merges) -> bool:
    return all({left, right, left + right} <= vocab.keys() for left, right in merges.pairs())


def _has_capitals(vocab: dict[str, int]) -> bool:
    return any("A" <= token <= "Z" for token in vocab if len(token) == 1)


def _configured(family: str, config: Config) -> Preset:
    """Return the family's preset, with the switches of tokenizer_config.json."""
    preset = PRESETS[_PRESET_OF.get(family, family)]
    if family == "mpnet":
        preset = replace(preset, specials=(), roles={}, wrap=None)
    if family in ("bert-cased", "xlm", "fastbpe"):
        return preset
    return replace(preset, components=class_components(family, config.settings, []))


def _read_codes(merges: _Merges, vocab: dict[str, int]) -> Definition:
    """They are applied as their own tools apply them: words end only at spaces, and any merge may be used.

    The ids are those of the vocabulary, if there is one; what else the codes can make comes after them.
    """
    preset, pairs = PRESETS["fastbpe"], list(dict.fromkeys(merges.pairs()))  # of equal merges, the first counts
    if not vocab:
        note(
            f"{merges.path} has no vocabulary, so characters beyond its own and Latin-1 are unknown; give "
            f"{flag('--vocab')}"
        )
    specials = [token for token in preset.specials if token in vocab or not vocab or token == "<unk>"]
    made, ends_apart = ["".join(pair) for pair in pairs], _ends_apart(merges, pairs)
    spelled = {*(vocab.keys() - set(specials) or _LATIN_1), *made}
    letters = sorted({char for token in spelled for char in token.removesuffix(WORD_END)})
    tokens = dict.fromkeys((*specials, *_in_both_places(letters), *made, *_in_both_places(made * ends_apart)))
    new = (token for token in tokens if token not in vocab)
    vocab = vocab | {token: id_ for id_, token in enumerate(new, max(vocab.values(), default=-1) + 1)}
    components = preset.components | {"pre_tokenizer": split(r"[ \r\n]+", "Removed")}
    return Definition(
        FastBpe(vocab, pairs, "<unk>", ends_apart=ends_apart), components, tuple(map(AddedToken, specials))
    )


def _ends_apart(merges: _Merges, pairs: list[tuple[str, str]]) -> bool:
    """In subword-nmt's version 0.1, </w> starts as a symbol by itself."""
    return merges.header in ("", "#version: 0.1") and any(right == WORD_END for _, right in pairs)


def _in_both_places(tokens: Iterable[str]) -> list[str]:
    return [form for token in tokens if not token.endswith(WORD_END) for form in (token, token + WORD_END)]


def vocab_json(vocab: dict[str, int]) -> bytes:
    return orjson.dumps(by_id(vocab), option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def merges_txt(merges: list[tuple[str, str]]) -> bytes:
    """Return merges.txt with no header, as XLM reads it."""
    return _joined(map(" ".join, merges))


def _joined(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _write_vocab_merges(pipeline: Pipeline, name: str) -> Export:
    model = pipeline.model
    if not isinstance(model, Bpe | FastBpe):
        cannot_hold("merges.txt", f"a {kind_of(model)} model, only BPE")
    lines, losses = splittable_merges(model.merges, "merges.txt")
    merges = _joined(("#version: 0.2", *lines))
    vocab = model.vocab | {token.content: id_ for id_, token in pipeline.added.items()}
    more: Json = (
        {"model": _settings(pipeline)} if isinstance(model, Bpe) else {"unk_token": model.unk_token, "vocab": vocab}
    )
    contents = {name: merges, "vocab.json": vocab_json(vocab)}
    return Export(contents | companion_file(name, merges, pipeline, **more), losses)


def _write_vocab_txt(pipeline: Pipeline, name: str) -> Export:
    if not isinstance(pipeline.model, WordPiece):
        cannot_hold("vocab.txt", f"a {kind_of(pipeline.model)} model, only WordPiece")
    tokens = tokens_by_id(pipeline)
    unfit = {id_ for id_, token in enumerate(tokens) if token and ("\n" in token or token != token.rstrip(" \t\r"))}
    losses = [
        f"vocab.txt cannot hold a line end or a final space, as in {quote(tokens[id_])}" for id_ in sorted(unfit)[:1]
    ]
    lines = (filler(id_) if not token or id_ in unfit else token for id_, token in enumerate(tokens))
    content = _joined(lines)
    added = [{"id": id_, **token._asdict()} for id_, token in sorted(pipeline.added.items()) if id_ not in unfit]
    return Export(
        {name: content} | companion_file(name, content, pipeline, model=_settings(pipeline), added_tokens=added), losses
    )


def _settings(pipeline: Pipeline) -> Json:
    return {key: value for key, value in model_json(pipeline.model).items() if key not in ("vocab", "merges")}


def _write_subword_nmt(pipeline: Pipeline, name: str) -> Export:
    model = _model_for_codes(pipeline, "subword-nmt")
    lines, losses = splittable_merges(model.merges, "subword-nmt")
    return _codes_export(
        pipeline, name, [f"#version: {'0.1' if getattr(model, 'ends_apart', False) else '0.2'}", *lines], losses
    )


def _write_fastbpe(pipeline: Pipeline, name: str) -> Export:
    model = _model_for_codes(pipeline, "fastBPE")
    if getattr(model, "ends_apart", False):
        cannot_hold("fastBPE", "codes of subword-nmt's version 0.1")
    lines, losses = splittable_merges(model.merges, "fastBPE")
    by_result: dict[str, str] = {}
    repeats = [line for line in lines if by_result.setdefault(line.replace(" ", ""), line) != line]
    losses += [f"fastBPE allows one merge for each token, and {quote(line)} is a second" for line in repeats[:1]]
    return _codes_export(pipeline, name, [f"{line} 0" for line in by_result.values()], losses)  # it ignores the counts


def _model_for_codes(pipeline: Pipeline, format_: str) -> Bpe | FastBpe:
    model = pipeline.model
    if isinstance(model, FastBpe):
        return model
    if not isinstance(model, Bpe) or model.suffix != WORD_END or model.prefix or pipeline.is_byte_level:
        cannot_hold(
            format_,
            f"this {kind_of(model)} model, only BPE over characters with {WORD_END}, as {flag('--preset', 'fastbpe')} "
            "trains",
        )
    return model


def _codes_export(pipeline: Pipeline, name: str, lines: list[str], losses: list[str]) -> Export:
    content, model = _joined(lines), pipeline.model
    companion = companion_file(name, content, pipeline, unk_token=model.unk_token, vocab=by_id(model.vocab))
    return Export({name: content} | companion, losses)


_BARE = ("path", "data", "preset", "pattern", "vocab")
VOCAB_JSON = Format(_read_vocab_json, takes=_BARE)
VOCAB_MERGES = Format(
    _read_vocab_merges, _write_vocab_merges, _BARE, holds_model=lambda one: isinstance(one.definition.model, Bpe)
)
VOCAB_TXT = Format(
    _read_vocab_txt, _write_vocab_txt, _BARE, holds_model=lambda one: isinstance(one.definition.model, WordPiece)
)
FASTBPE, SUBWORD_NMT = Format(write=_write_fastbpe), Format(write=_write_subword_nmt)
