"""tokenizer.json's normalizers, as steps."""

import binascii
import struct
from collections.abc import Callable

from tokcli.engine.pipeline.rewrites import CharMap, NormalForm
from tokcli.engine.pipeline.spec import Spec, refuse
from tokcli.engine.pipeline.steps import ByteLevel, Prefix, Replace, Step, Strip
from tokcli.engine.text import unicode
from tokcli.engine.text.unicode import CharSet

_NMT_DELETED = CharSet.of_ranges([(0x01, 0x08), (0x0B, 0x0B), (0x0E, 0x1F)]) | CharSet.of("\x7f\x8f\x9f")
_NMT_SPACES = CharSet.of("\t\n\f\r\u1680\u200b\u200c\u200d\u200e\u200f\u2028\u2029\u2581\ufeff\ufffd")


def normalizer_steps(spec: Spec) -> list[Step]:
    return spec.build(_BUILDERS, _TELLTALES)


def _delete(chars: CharSet) -> Step:
    return CharMap(chars, lambda char: "")


def _clean(deleted: CharSet, spaces: CharSet) -> Step:
    return CharMap(deleted | spaces, lambda char: "" if char in deleted else " ")


def _lowercase() -> Step:
    return CharMap(CharSet.of(unicode.lowercase()), unicode.lowercase().__getitem__)


def _bert(spec: Spec) -> list[Step]:
    steps = []
    if spec.get("clean_text", bool, True):
        steps.append(_clean(unicode.chars("bert_control"), unicode.chars("white_space")))
    if spec.get("handle_chinese_chars", bool, True):
        steps.append(CharMap(unicode.chars("bert_chinese"), lambda char: f" {char} "))
    strip_accents = spec.optional("strip_accents", bool)
    lowercase = spec.get("lowercase", bool, True)
    if lowercase if strip_accents is None else strip_accents:
        steps += [NormalForm("NFD"), _delete(unicode.chars("bert_accent"))]
    return [*steps, _lowercase()] if lowercase else steps


def _replace(spec: Spec) -> list[Step]:
    pattern, literal = spec.pattern()
    content = spec.get("content", str)
    if literal is not None and len(literal) == 1:
        return [CharMap(CharSet.of(literal), lambda char: content)]
    return [Replace(pattern, content)]


def _precompiled(spec: Spec) -> list[Step]:
    from tokcli.engine.pipeline.charsmap import charsmap_of

    try:
        return [charsmap_of(binascii.a2b_base64(spec.get("precompiled_charsmap", str), strict_mode=True))]
    except (ValueError, struct.error):
        refuse(spec.path_of("precompiled_charsmap"), "not a SentencePiece character map")


_BUILDERS: dict[str, Callable[[Spec], list[Step]]] = {
    "BertNormalizer": _bert,
    "ByteLevel": lambda spec: [ByteLevel()],
    "Lowercase": lambda spec: [_lowercase()],
    "NFC": lambda spec: [NormalForm("NFC")],
    "NFD": lambda spec: [NormalForm("NFD")],
    "NFKC": lambda spec: [NormalForm("NFKC")],
    "NFKD": lambda spec: [NormalForm("NFKD")],
    "Nmt": lambda spec: [_clean(_NMT_DELETED, _NMT_SPACES)],
    "Precompiled": _precompiled,
    "Prepend": lambda spec: [Prefix(spec.get("prepend", str))],
    "Replace": _replace,
    "Sequence": lambda spec: [step for item in spec.children("normalizers") for step in normalizer_steps(item)],
    "Strip": lambda spec: [Strip(spec.get("strip_left", bool, True), spec.get("strip_right", bool, True))],
    "StripAccents": lambda spec: [_delete(unicode.chars("mark"))],
}
_TELLTALES = {
    "clean_text": "BertNormalizer",
    "strip_left": "Strip",
    "normalizers": "Sequence",
    "precompiled_charsmap": "Precompiled",
    "pattern": "Replace",
    "prepend": "Prepend",
}
