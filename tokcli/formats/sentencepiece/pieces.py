"""SentencePiece's idea of a tokenizer, which GGUF shares: typed pieces with scores, and rules for spaces."""

import binascii
import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

from tokcli.errors import TokenizerError
from tokcli.formats.export import cannot_hold, filler, kind_of, tokens_by_id
from tokcli.formats.ranked import recover_merges
from tokcli.models.base import Model, byte_token
from tokcli.models.bpe import Bpe
from tokcli.models.unigram import Unigram
from tokcli.pipeline.added_tokens import AddedToken, FindTokens
from tokcli.pipeline.charsmap import Charsmap
from tokcli.pipeline.decoders import OWN_RULES
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.presets import replacing, sequence, split, stages
from tokcli.pipeline.rewrites import NormalForm, Rewrite
from tokcli.pipeline.spec import Json
from tokcli.pipeline.steps import run_steps, white_space
from tokcli.text import unicode
from tokcli.text.charset import CharSet
from tokcli.text.double_array import compile_rules
from tokcli.text.pattern_syntax import MAX_LENGTH

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
MARKER = "▁"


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

    def of_type(self, *types: int) -> list[str]:
        return [text for text, kind in zip(self.texts, self.types, strict=True) if kind in types]


def to_definition(pieces: Pieces, unk_id: int | None, *, decodes_as_library: bool = False) -> Definition:
    """Return the tokenizer in HF's spelling, which gives the same ids but for what `Dialect` lists."""
    if not all(map(math.isfinite, pieces.scores)):
        raise TokenizerError("a piece's score is not a number; download the file again")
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
    steps += [replacing("String", " ", MARKER)] * pieces.marks_spaces
    steps += [replacing("Regex", rf"{marker}+\z", "")] * pieces.removes_extra_spaces
    decoders = [replacing("String", MARKER, " "), *[{"type": "ByteFallback"}] * has_bytes, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * pieces.adds_prefix
    # Where no piece spans a space, a split there changes nothing, and lets words be cached.
    splits = pieces.is_unigram and marker in pieces.texts and not any(marker in text[1:] for text in pieces.texts)
    cut = {"type": "Split", "pattern": {"String": marker}, "behavior": "MergedWithNext", "invert": False}
    return {
        "normalizer": sequence("normalizers", steps),
        "pre_tokenizer": cut if splits else None,
        "decoder": sequence("decoders", decoders),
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
    types = [UNUSED if text is None else NORMAL for text in texts]
    bytes_ = map(byte_token, range(256)) if model.byte_fallback else ()
    typed = {
        BYTE: map(model.vocab.get, bytes_),
        USER_DEFINED: map(model.vocab.get, _user_symbols(pipeline)),
    }
    for kind, ids in (
        *typed.items(),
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
        [filler(id_) if text is None else text for id_, text in enumerate(texts)],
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
