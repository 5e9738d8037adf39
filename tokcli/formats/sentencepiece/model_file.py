"""SentencePiece's .model files, with Unigram or BPE."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

from tokcli.errors import TokenizerError, quote
from tokcli.formats.export import Export, Format, cannot_hold, is_scored, template_note
from tokcli.formats.sentencepiece.pieces import (
    BYTE,
    CONTROL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Pieces,
    from_pipeline,
    to_definition,
)
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.dialect import Dialect
from tokcli.pipeline.pipeline import Pipeline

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


def read_sentencepiece(data: bytes) -> Definition:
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
    if not all(map(math.isfinite, pieces.scores)):
        raise TokenizerError("a piece's score is not a number; download the file again")
    unsupported = {
        "a model of words or characters": model.trainer.model_type not in (_UNIGRAM, _BPE),
        "treat_whitespace_as_suffix": model.trainer.treat_whitespace_as_suffix,
        "BPE with unused pieces": not pieces.is_unigram and UNUSED in pieces.types,
        "a denormalizer with rules for spaces": pieces.denormalizer
        and any(getattr(model.denormalizer, name) for name in _SPACE_RULES),
    }
    for name in filter(unsupported.__getitem__, unsupported):
        raise TokenizerError(f"tokcli cannot run {name} exactly; use the sentencepiece package for this model")


def write_sentencepiece(pipeline: Pipeline, name: str) -> Export:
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


SENTENCEPIECE = Format(read_sentencepiece, write_sentencepiece, holds_settings=False, holds_model=is_scored)
