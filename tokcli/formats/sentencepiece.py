"""SentencePiece's .model files, with Unigram or BPE.

GGUF shares their idea of a tokenizer: typed pieces with scores, and rules for spaces.
"""

import binascii
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from tokcli.core.errors import TokenizerError, quote
from tokcli.engine.models.base import Model, byte_token
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.pipeline.added_tokens import AddedToken, FindTokens
from tokcli.engine.pipeline.charsmap import Charsmap, compile_rules
from tokcli.engine.pipeline.decoders import OWN_RULES
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.dialect import Dialect
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.presets import MARK_SPACES, replacing, sequence, split, split_before, stages, unmarking
from tokcli.engine.pipeline.rewrites import NormalForm, Rewrite
from tokcli.engine.pipeline.spec import Json
from tokcli.engine.pipeline.steps import Piece, run_steps, white_space
from tokcli.engine.text import unicode
from tokcli.engine.text.pattern_syntax import MAX_LENGTH
from tokcli.engine.text.unicode import CharSet
from tokcli.formats.ranked import recover_merges
from tokcli.formats.registry import Export, Format, cannot_hold, is_scored, kind_of, template_note, tokens_by_id

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
MARKER = "▁"

_UNIGRAM, _BPE = 1, 2
_ROLES = ("unk", "bos", "eos", "pad")
_SPACE_RULES = ("add_dummy_prefix", "remove_extra_whitespaces", "escape_whitespaces")
# The fields that we use: a name, a number, a type and a default.
_MESSAGES: dict[str, list[tuple[str, int, str, str]]] = {
    "Piece": [("piece", 1, "bytes", ""), ("score", 2, "float", ""), ("type", 3, "int32", "1")],
    "Trainer": [
        ("model_type", 3, "int32", "1"),
        ("vocab_size", 4, "int32", ""),
        ("treat_whitespace_as_suffix", 24, "bool", ""),
        ("byte_fallback", 35, "bool", ""),
        ("unk_surface", 44, "bytes", ""),
        *((f"{role}_id", 40 + at, "int32", "") for at, role in enumerate(_ROLES)),
        *(
            (f"{role}_piece", 45 + at, "bytes", name)
            for at, (role, name) in enumerate(zip(_ROLES, ("<unk>", "<s>", "</s>", "<pad>"), strict=True))
        ),
    ],
    "Normalizer": [
        ("name", 1, "bytes", ""),
        ("precompiled_charsmap", 2, "bytes", ""),
        ("add_dummy_prefix", 3, "bool", "true"),
        ("remove_extra_whitespaces", 4, "bool", "true"),
        ("escape_whitespaces", 5, "bool", "true"),
    ],
    "Model": [
        ("pieces", 1, "Piece", ""),
        ("trainer", 2, "Trainer", ""),
        ("normalizer", 3, "Normalizer", ""),
        ("denormalizer", 5, "Normalizer", ""),
    ],
}


@dataclass
class Pieces:
    """The pieces of a SentencePiece model, and its rules for normalizing."""

    is_unigram: bool
    texts: list[str]
    scores: list[float]
    types: list[int]
    charsmap: bytes = b""
    adds_prefix: bool = True
    removes_extra_spaces: bool = False
    marks_spaces: bool = True
    unk_surface: str = " \u2047 "  # what the unknown piece decodes to
    denormalizer: bytes = b""

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, self.scores)):
            raise TokenizerError("a piece's score is not a number; download the file again")

    def of_type(self, *types: int) -> list[str]:
        return [text for text, kind in zip(self.texts, self.types, strict=True) if kind in types]


def to_definition(pieces: Pieces, unk_id: int | None, *, decodes_as_library: bool = False) -> Definition:
    """Return the tokenizer in HF's spelling, which gives the same ids but for what `Dialect` lists."""
    has_bytes = BYTE in pieces.types
    model = _unigram(pieces, unk_id, has_bytes) if pieces.is_unigram else bpe_model(pieces, unk_id, has_bytes)
    components, symbols = _components(pieces, has_bytes), pieces.of_type(USER_DEFINED)
    rules: Json = {"denormalizer": _base64(pieces.denormalizer)} if pieces.denormalizer else {}
    if decodes_as_library and unk_id is not None:
        rules |= {"unk_token": pieces.texts[unk_id], "unk_surface": pieces.unk_surface}
        rules |= {"strips_prefix": pieces.adds_prefix or pieces.removes_extra_spaces}
    components["decoder"] |= {OWN_RULES: rules} if rules else {}
    # As added tokens, user-defined pieces would bring a second prefix in HF. Unigram has them by their scores,
    # and BPE as words of their own, which are looked up whole.
    pattern = "|".join(map(_escaped, sorted(symbols, key=len, reverse=True)))
    added = pieces.of_type(UNKNOWN, CONTROL, *[UNUSED] * pieces.is_unigram)
    tokens = list(map(AddedToken, added))
    if isinstance(model, Bpe) and len(pattern) > MAX_LENGTH:
        tokens += [AddedToken(symbol, special=False) for symbol in symbols]
    elif isinstance(model, Bpe) and symbols:
        model.ignore_merges, components["pre_tokenizer"] = True, split(pattern)
    return Definition(model, components, tuple(tokens))


def _escaped(text: str) -> str:
    return "".join(char if char.isalnum() or not char.isascii() else f"\\x{{{ord(char):x}}}" for char in text)


def _unigram(pieces: Pieces, unk_id: int | None, has_bytes: bool) -> Model:
    """A user-defined piece gets the score that SentencePiece gives it, which all but forces it."""
    scores = (
        score if kind == NORMAL else 0.1 * (len(text.encode()) - 1) if kind == USER_DEFINED else 0.0
        for text, score, kind in zip(pieces.texts, pieces.scores, pieces.types, strict=True)
    )
    return Unigram(pieces.texts, list(map(repr, scores)), unk_id=unk_id, byte_fallback=has_bytes)


def bpe_model(pieces: Pieces, unk_id: int | None, has_bytes: bool) -> Model:
    vocab = {text: id_ for id_, text in enumerate(pieces.texts)}
    rank_of = {score: rank for rank, score in enumerate(sorted(set(pieces.scores), reverse=True))}
    entries = zip(pieces.texts, pieces.scores, pieces.types, strict=True)
    merge_ids, _ = recover_merges(vocab, {text: rank_of[score] for text, score, kind in entries if kind == NORMAL})
    unk_token = None if unk_id is None else pieces.texts[unk_id]
    return Bpe(vocab, merge_ids, unk_token=unk_token, fuse_unk=True, byte_fallback=has_bytes)


def _base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def charsmap_steps(pieces: Pieces) -> list[Json]:
    return [{"type": "Precompiled", "precompiled_charsmap": _base64(pieces.charsmap)}] if pieces.charsmap else []


def _components(pieces: Pieces, has_bytes: bool) -> Json:
    marker = MARKER if pieces.marks_spaces else " "
    steps = charsmap_steps(pieces)
    steps += [{"type": "Prepend", "prepend": " " if pieces.removes_extra_spaces else marker}] * pieces.adds_prefix
    if pieces.removes_extra_spaces:
        steps += [replacing("Regex", " {2,}", " "), *[replacing("Regex", r"\A ", "")] * (not pieces.adds_prefix)]
    steps += [MARK_SPACES] * pieces.marks_spaces
    steps += [replacing("Regex", rf"{marker}+\z", "")] * pieces.removes_extra_spaces
    # Where no piece spans a space, a split there changes nothing, and lets words be cached.
    splits = pieces.is_unigram and marker in pieces.texts and not any(marker in text[1:] for text in pieces.texts)
    return {
        "normalizer": sequence("normalizers", steps),
        "pre_tokenizer": split_before(marker) if splits else None,
        "decoder": unmarking(has_bytes=has_bytes, strips_prefix=pieces.adds_prefix),
    }


def from_pipeline(pipeline: Pipeline, format_: str) -> Pieces:
    """Return the nearest that such a file can come. The rules for spaces are read off what the pipeline does."""
    model = pipeline.definition.model
    if not isinstance(model, Unigram | Bpe) or pipeline.is_byte_level or (isinstance(model, Bpe) and model.suffix):
        cannot_hold(
            format_, f"this {kind_of(model)} model, only Unigram or BPE over characters with {MARKER} for a space"
        )
    texts = tokens_by_id(pipeline)
    if isinstance(model, Unigram):
        scores = model.scores + [0.0] * (len(texts) - len(model.scores))
    else:
        ranks = {result: rank for rank, result in reversed(list(enumerate(model.merge_ids[2::3])))}
        scores = [-float(ranks.get(id_, len(model.merge_ids) // 3 + id_)) for id_ in range(len(texts))]
    types = [NORMAL if id_ in pipeline.tokens else UNUSED for id_ in range(len(texts))]
    bytes_ = map(byte_token, range(256)) if model.byte_fallback else ()
    for kind, ids in (
        (BYTE, map(model.vocab.get, bytes_)),
        (USER_DEFINED, map(model.vocab.get, _user_symbols(pipeline))),
        (USER_DEFINED, pipeline.added),
        (CONTROL, pipeline.special_ids),
        (UNKNOWN, [model.unk_id]),
    ):
        for id_ in ids:
            if id_ is not None:
                types[id_], scores[id_] = kind, 0.0
    steps = [step for step in pipeline.steps if not isinstance(step, FindTokens)]
    probe = "".join(piece.text for piece in run_steps(steps, Piece("a  b", lead=1)))
    rules = (pipeline.definition.components.get("decoder") or {}).get(OWN_RULES, {})
    removes_extra = len(probe.partition("a")[2]) <= 2
    return Pieces(
        isinstance(model, Unigram),
        texts,
        scores,
        types,
        _charsmap(pipeline),
        adds_prefix=not probe.startswith("a"),
        removes_extra_spaces=removes_extra,
        marks_spaces=" " not in probe,
        unk_surface=rules.get("unk_surface", Pieces.unk_surface),
        denormalizer=binascii.a2b_base64(rules.get("denormalizer", "")),
    )


def _user_symbols(pipeline: Pipeline) -> Iterable[str]:
    """In HF's spelling of BPE, they are the alternatives of the split."""
    model, dialect = pipeline.definition.model, pipeline.definition.dialect
    if dialect or not (isinstance(model, Bpe) and model.ignore_merges):
        return dialect.user_symbols if dialect else ()
    pattern = (pipeline.components["pre_tokenizer"] or {}).get("pattern", {}).get("Regex", "")
    alternatives = set(pattern.split("|"))
    return [token for token in model.vocab if _escaped(token) in alternatives]


def _charsmap(pipeline: Pipeline) -> bytes:
    """Return the pipeline's own, or one compiled from its normal forms and the like."""
    steps = [step for step in pipeline.normalizer if isinstance(step, Rewrite) and step.rewrite(" ") != MARKER]
    splitters = stages(pipeline.components["pre_tokenizer"], "pretokenizers")
    spaces = white_space() if any(stage["type"] == "WhitespaceSplit" for stage in splitters) else ""
    to_space = dict.fromkeys(map(ord, spaces), " ")

    def rewrite(text: str) -> str:
        for step in steps:
            text = step.rewrite(text)
        return text.translate(to_space)

    if len(steps) == 1 and isinstance(steps[0], Charsmap):
        unmapped = [space for space in spaces if steps[0].rewrite(space) != rewrite(space)]
        return compile_rules(dict.fromkeys(unmapped, " "), steps[0].blob) if unmapped else steps[0].blob
    changes = CharSet.of(spaces)
    for step in steps:
        changes |= step.changes
    rules = {char: rewrite(char) for char in changes - CharSet.of("\0")}
    if any(isinstance(step, NormalForm) and len(step.rewrite("e\u0301")) == 1 for step in steps):
        rules |= {key: rewrite(key) for key in _composable(rules)}
    rules = {key: text for key, text in rules.items() if key != text}
    return compile_rules(rules) if rules else b""


def _composable(singles: dict[str, str]) -> Iterator[str]:
    """Return the sequences that compose to one character, with each part in any spelling that normalizes to it."""
    spellings = defaultdict(list)
    for char, result in singles.items():
        spellings[result].append(char)
    for char in unicode.chars("NFD_changes"):
        parts = unicodedata.normalize("NFD", char)
        if len(parts) > 1 and unicodedata.normalize("NFC", parts) == char:
            yield parts
            pair = unicodedata.normalize("NFC", parts[:-1]), parts[-1]
            yield from map("".join, product(*([part, *spellings[part]] for part in pair)))


def _read_sentencepiece(data: bytes) -> Definition:
    pieces, roles = read_pieces(data)
    definition = to_definition(pieces, pieces.types.index(UNKNOWN), decodes_as_library=True)
    return replace(definition, roles=roles, dialect=Dialect(False, tuple(pieces.of_type(USER_DEFINED))))


def read_pieces(data: bytes) -> tuple[Pieces, dict[str, str | None]]:
    """Return the checked pieces, and the token of each role."""
    from google.protobuf.message import DecodeError

    try:
        model = _model_class().FromString(data)
        texts = [piece.piece.decode() for piece in model.pieces]
    except (DecodeError, UnicodeDecodeError):
        raise TokenizerError("this SentencePiece model is cut short or damaged; download it again") from None
    trainer, normalizer = model.trainer, model.normalizer
    pieces = Pieces(
        trainer.model_type == _UNIGRAM,
        texts,
        [piece.score for piece in model.pieces],
        [piece.type for piece in model.pieces],
        normalizer.precompiled_charsmap,
        normalizer.add_dummy_prefix,
        normalizer.remove_extra_whitespaces,
        normalizer.escape_whitespaces,
        trainer.unk_surface.decode(errors="replace") if trainer.HasField("unk_surface") else Pieces.unk_surface,
        model.denormalizer.precompiled_charsmap,
    )
    _check(model, pieces)
    named = {role: getattr(trainer, f"{role}_piece").decode(errors="replace") for role in _ROLES}
    controls = set(pieces.of_type(CONTROL))
    roles = {role: token if token in controls else None for role, token in named.items()}
    return pieces, roles | {"unk": pieces.of_type(UNKNOWN)[0]}


def _check(model: Any, pieces: Pieces) -> None:
    if pieces.types.count(UNKNOWN) != 1 or not (model.HasField("trainer") and model.HasField("normalizer")):
        raise TokenizerError("this SentencePiece model is cut short or damaged; download it again")
    if len(set(pieces.texts)) < len(pieces.texts) or not all(pieces.texts):
        raise TokenizerError("a piece is empty or is listed twice, which SentencePiece refuses too; mend the model")
    unsupported = {
        "a model of words or characters": model.trainer.model_type not in (_UNIGRAM, _BPE),
        "treat_whitespace_as_suffix": model.trainer.treat_whitespace_as_suffix,
        "BPE with unused pieces": not pieces.is_unigram and UNUSED in pieces.types,
        "a denormalizer with rules for spaces": pieces.denormalizer
        and any(getattr(model.denormalizer, name) for name in _SPACE_RULES),
    }
    for name in filter(unsupported.__getitem__, unsupported):
        raise TokenizerError(f"tokcli cannot run {name} exactly; use the sentencepiece package for this model")


def _write_sentencepiece(pipeline: Pipeline, name: str) -> Export:
    pieces = from_pipeline(pipeline, "SentencePiece")
    if UNKNOWN not in pieces.types:
        cannot_hold("SentencePiece", "a model with no unknown token")
    if len(set(pieces.texts)) < len(pieces.texts):
        cannot_hold("SentencePiece", f"a piece twice, as {quote(Counter(pieces.texts).most_common(1)[0][0])} is")
    if pieces.types.count(BYTE) not in (0, 256):
        cannot_hold("SentencePiece", "byte fallback without all 256 bytes")
    if any("\0" in text for text in pieces.texts):
        cannot_hold("SentencePiece", "a piece with a NUL character")
    model = _model_class()()
    for text, score, kind in zip(pieces.texts, pieces.scores, pieces.types, strict=True):
        model.pieces.add(piece=text.encode(), score=score, type=CONTROL if kind == UNUSED else kind)
    model.trainer.model_type = _UNIGRAM if pieces.is_unigram else _BPE
    model.trainer.vocab_size, model.trainer.byte_fallback = len(pieces.texts), BYTE in pieces.types
    for role in _ROLES:
        id_ = pieces.types.index(UNKNOWN) if role == "unk" else pipeline.role_id(role)
        setattr(model.trainer, f"{role}_id", -1 if id_ is None else id_)
        if id_ is not None:
            setattr(model.trainer, f"{role}_piece", pieces.texts[id_].encode())
    model.normalizer.name = b"user_defined" if pieces.charsmap else b"identity"
    model.normalizer.precompiled_charsmap = pieces.charsmap
    model.normalizer.add_dummy_prefix = pieces.adds_prefix
    model.normalizer.remove_extra_whitespaces = pieces.removes_extra_spaces
    model.normalizer.escape_whitespaces = pieces.marks_spaces
    if pieces.unk_surface != Pieces.unk_surface:
        model.trainer.unk_surface = pieces.unk_surface.encode()
    if pieces.denormalizer:
        model.denormalizer.precompiled_charsmap = pieces.denormalizer
        for rule in _SPACE_RULES:
            setattr(model.denormalizer, rule, False)
    return Export({name: model.SerializeToString()}, notes=template_note(pipeline, "SentencePiece"))


@cache
def _model_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="sentencepiece.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, number, kind, default in fields:
            label = kinds.LABEL_REPEATED if kind == "Piece" else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label, default_value=default or None)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


SENTENCEPIECE = Format(_read_sentencepiece, _write_sentencepiece, holds_settings=False, holds_model=is_scored)
