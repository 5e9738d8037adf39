"""The tokenizer in a GGUF file, as llama.cpp runs it with special tokens parsed. One that is written has no weights.

Only the metadata is read, which stands at the start of the file, before the weights.
"""

import mmap
import struct
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tokcli.core.errors import TokenizerError, UsageError, flag, note, quote
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.added_tokens import AddedToken, with_ids
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.dialect import Dialect
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.presets import (
    PRESETS,
    byte_level,
    metaspace,
    sequence,
    template_around,
    unmarking,
    wrapping,
)
from tokcli.engine.pipeline.spec import Json, Spec, refuse
from tokcli.formats import sentencepiece as sp
from tokcli.formats.gguf_splits import KNOWN_RECIPES, SplitRule, demoted, nearest_rule, promoted, rule_named
from tokcli.formats.registry import (
    Export,
    Format,
    cannot_hold,
    filler,
    is_bpe_of_bytes,
    is_plain_bpe,
    is_scored,
    kind_of,
    normalizer_of_bytes,
    splittable_merges,
    tokens_by_id,
)
from tokcli.formats.text_files import naming
from tokcli.formats.tokenizer_json import checked_merge_ids
from tokcli.storage import files

MAGIC = b"GGUF"

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TYPES = {bool: 7, int: 4, str: _STRING}
_ITEM_TYPES = {int: 5, float: 6, str: _STRING}
_SIZE = struct.Struct("<Q")
_ALIGNMENT = 32
_MOST_METADATA = 64 << 20  # The weights follow it, and are not downloaded.

_PREFIX = "tokenizer.ggml."
_ROLE_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}  # sic
# What llama.cpp assumes where the file is silent.
_DEFAULT_ROLES: dict[str, dict[str, int]] = {
    "gpt2": {},
    "gemma4": {},
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
}
# Where the file names no token for these, llama.cpp takes a fixed id: for byte-level BPE 11, which is mostly a comma.
_ASSUMED_ROLES = {"gpt2": ("eos", "bos"), "llama": ("eos", "bos"), "t5": ("eos",)}


class _Metadata(NamedTuple):
    """The keys and values of a GGUF file."""

    values: dict[str, Any]  # an array of bytes is `bytes`
    tensors: int


def read_metadata(path: str) -> _Metadata:
    try:
        with files.mapped(path, _MOST_METADATA) as data:
            return _Reader(data).metadata()
    except OSError as error:
        raise TokenizerError(f"cannot read it: {error.strerror}; name a GGUF file on disk") from None
    except (struct.error, KeyError, OverflowError, RecursionError, ValueError):
        raise TokenizerError("this GGUF file is cut short or damaged; download it again") from None


class _Reader:
    """Parses GGUF's typed values from the start of a file."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, len(MAGIC)

    def metadata(self) -> _Metadata:
        version, tensors, count = self._take("IQQ")
        if version not in (2, 3):
            raise TokenizerError("tokcli reads little-endian GGUF of versions 2 and 3; convert the model again")
        values = {}
        for _ in range(count):
            key = self._strings(1)[0]
            values[key] = self._values(self._take("I")[0], 1)[0]
        return _Metadata(values, tensors)

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            return [self._array(*self._take("IQ")) for _ in range(count)]
        return list(self._take(f"{count}{_NUMBERS[kind]}"))

    def _array(self, kind: int, count: int) -> Any:
        return self._take(f"{count}s")[0] if kind in (0, 1) else self._values(kind, count)

    def _strings(self, count: int) -> list[str]:
        data, at, strings = self._data, self._at, []
        for _ in range(count):
            start = at + 8
            at = start + _SIZE.unpack_from(data, at)[0]
            if at > len(data):
                raise ValueError("past the end")
            strings.append(data[start:at].decode(errors="surrogateescape"))
        self._at = at
        return strings


def metadata_file(values: Mapping[str, Any]) -> bytes:
    """Return a GGUF file with no tensors."""
    parts = [MAGIC, struct.pack("<IQQ", 3, 0, len(values))]
    for key, value in values.items():
        parts.append(_packed(_STRING, [key]))
        if isinstance(value, list | bytes):
            kind = 0 if isinstance(value, bytes) else _ITEM_TYPES[type(value[0]) if value else str]
            parts += (struct.pack("<IIQ", _ARRAY, kind, len(value)), _packed(kind, list(value)))
        else:
            parts += (struct.pack("<I", _TYPES[type(value)]), _packed(_TYPES[type(value)], [value]))
    data = b"".join(parts)
    return data + bytes(-len(data) % _ALIGNMENT)


def _packed(kind: int, values: list[Any]) -> bytes:
    if kind == _STRING:
        return b"".join([_SIZE.pack(len(data)) + data for data in map(str.encode, values)])
    return struct.pack(f"<{len(values)}{_NUMBERS[kind]}", *values)


def _read_gguf(path: str, preset: str | None, pattern: str | None) -> Definition:
    with naming(path):
        return _definition(path, preset, pattern)


def _definition(path: str, preset: str | None, pattern: str | None) -> Definition:
    values = read_metadata(path).values
    spec = Spec(
        {key.removeprefix(_PREFIX): value for key, value in values.items() if key.startswith(_PREFIX)}, _PREFIX[:-1]
    )
    if "tokens" not in spec.value:
        raise TokenizerError("this GGUF file holds no tokenizer; of a model in several parts, name the first")
    if (kind := spec.get("model", str)) not in _DEFAULT_ROLES:
        raise TokenizerError(f"tokcli cannot run llama.cpp's tokenizer model {quote(kind)}; use llama.cpp for it")
    tokens = _listed(spec, "tokens", str, [])
    tokens = [token or f"[EMPTY_{id_}]" for id_, token in enumerate(tokens)] if "" in tokens else tokens
    if kind != "gpt2" and (preset or pattern):
        raise UsageError(f"{path} holds its whole tokenizer; leave out {flag('--preset')} and {flag('--pattern')}")
    types = _listed(spec, "token_type", int, [sp.NORMAL] * len(tokens))
    ids = _DEFAULT_ROLES[kind] | {
        role: spec.value[f"{key}_token_id"] for role, key in _ROLE_KEYS.items() if f"{key}_token_id" in spec.value
    }
    ids = {role: id_ for role, id_ in ids.items() if type(id_) is int and 0 <= id_ < len(tokens)}
    adds_bos, needs_bos = kind == "llama", False
    if kind == "bert":
        definition = _wordpiece(spec, tokens, types, ids)
    elif kind in ("gpt2", "gemma4"):
        rule = None if preset or pattern else rule_named("gemma4" if kind == "gemma4" else spec.optional("pre", str))
        definition, adds_bos = _bpe(spec, tokens, types, rule, preset, pattern), bool(rule and rule.adds_bos)
        needs_bos = bool(rule and "gemma4" in rule.names)  # llama.cpp overrules the file
    else:
        definition = _scored(spec, tokens, types, ids.get("unk"))
    definition = _with_stripping(_with_control_tokens(definition, spec, path), values)
    if kind != "bert":
        wanted = {
            "bos": spec.get("add_bos_token", bool, adds_bos) or needs_bos,
            "eos": spec.get("add_eos_token", bool, kind == "t5"),
        }
        before, after = ({tokens[ids[role]]: ids[role]} if wanted[role] and role in ids else {} for role in wanted)
        components = definition.components | {"post_processor": template_around(before, after)}
        roles = dict.fromkeys(("bos", "eos")) | {role: tokens[id_] for role, id_ in ids.items()}
        definition = replace(definition, components=components, roles=roles)
    return replace(definition, settings=_chat_settings(values))


def _listed(spec: Spec, key: str, kind: type, default: list[Any]) -> list[Any]:
    values = spec.get(key, list, default)
    if not values or set(map(type, values)) != {kind} or (default and len(values) != len(default)):
        refuse(spec.path_of(key), "this is not a list with an entry for each token")
    try:
        "".join(values if kind is str else ()).encode()
    except UnicodeEncodeError:
        refuse(spec.path_of(key), "a token is not UTF-8", "tokcli cannot run it exactly")
    return values


def _added(tokens: list[str], types: list[int]) -> tuple[AddedToken, ...]:
    pairs = zip(tokens, types, strict=True)
    found = (sp.UNKNOWN, sp.CONTROL, sp.USER_DEFINED)
    return tuple(AddedToken(token, special=kind != sp.USER_DEFINED) for token, kind in pairs if kind in found)


def _bpe(
    spec: Spec, tokens: list[str], types: list[int], rule: SplitRule | None, preset: str | None, pattern: str | None
) -> Definition:
    gaps = {id_ for id_, kind in enumerate(types[:-1]) if kind == sp.UNUSED and tokens[id_] == filler(id_)}
    vocab = {token: id_ for id_, token in enumerate(tokens) if id_ not in gaps}
    merges = checked_merge_ids(vocab, spec.get("merges", list), "", lambda index: f"{spec.path}.merges[{index}]")
    if rule and not rule.is_byte_level:
        return _marked_spaces(spec, Bpe(vocab, merges, byte_fallback=True), rule, _added(tokens, types))
    if spec.get("metaspace.prepend_scheme", str, "never") != "never":
        refuse(spec.path_of("metaspace.prepend_scheme"), "it is set for byte-level BPE", "tokcli cannot run it exactly")
    rule = rule or SplitRule((), (pattern or "",))
    pre_tokenizer = PRESETS[preset].components.get("pre_tokenizer") if preset and not pattern else rule.pre_tokenizer
    model = Bpe(vocab, merges, ignore_merges=rule.ignores_merges)
    return Definition(model, {"pre_tokenizer": pre_tokenizer, "decoder": byte_level()}, _added(tokens, types))


def _marked_spaces(spec: Spec, model: Bpe, rule: SplitRule, added: tuple[AddedToken, ...]) -> Definition:
    scheme = spec.choice("metaspace.prepend_scheme", ("never", "first"), "never")
    splitter = sequence("pretokenizers", [metaspace(scheme, split=False), rule.pre_tokenizer])
    decoder = unmarking(has_bytes=True, strips_prefix=scheme == "first")
    return Definition(model, {"pre_tokenizer": splitter, "decoder": decoder}, added)


def _with_control_tokens(definition: Definition, spec: Spec, path: str) -> Definition:
    vocab = definition.model.vocab
    spared = demoted(vocab)
    kept = [token for token in definition.added_tokens if token.content not in spared]
    known = {token.content for token in kept}
    new = [name for name in promoted(vocab, spec.value, spec.value.get("pre")) if name not in known]
    if new:
        note(
            f"{path}: as in llama.cpp, text that spells {' or '.join(map(quote, new))} becomes one control token, "
            "though the file lists it as ordinary; the model's own tokenizer.json may give other ids"
        )
    return replace(definition, added_tokens=(*kept, *map(AddedToken, new)))


def _with_stripping(definition: Definition, values: dict[str, Any]) -> Definition:
    """GGUF has no place for the tokens that take in spaces, so llama.cpp goes by the names of a few models."""
    name = str(values.get("general.name", "")).lower()
    kinds = f"{values.get(_PREFIX + 'pre')} {values.get('general.architecture')}"
    added = definition.added_tokens
    if any(kind in kinds for kind in ("jina-v2-de", "jina-v2-es", "jina-v2-code", "nomic-bert-moe", "jina-bert-v3")):
        added = tuple(token._replace(lstrip=token.content == "<mask>") for token in added)
    elif "phi-3" in name or "phi3" in name:
        added = tuple(token._replace(rstrip=token.content not in ("<unk>", "<s>", "<|endoftext|>")) for token in added)
    elif "modern-bert" in name:
        added = tuple(token._replace(lstrip=token.content == "[MASK]") for token in added)
    return replace(definition, added_tokens=added)


def _scored(spec: Spec, tokens: list[str], types: list[int], unk_id: int | None) -> Definition:
    is_unigram, charsmap = spec.value["model"] == "t5", spec.value.get("precompiled_charsmap", b"")
    if not isinstance(charsmap, bytes):
        refuse(spec.path_of("precompiled_charsmap"), "this is not an array of bytes")
    removes_extra_spaces = is_unigram and spec.get("remove_extra_whitespaces", bool, False)
    if is_unigram and spec.get("normalizer.nfc", bool, False):
        refuse(spec.path_of("normalizer.nfc"), "tokcli cannot run it exactly", "name the model's tokenizer.json")
    are_whole = all(type(score) is int for score in spec.get("scores", list, [0.0]))
    pieces = sp.Pieces(
        is_unigram,
        tokens,
        list(map(float, _listed(spec, "scores", int if are_whole else float, [0.0] * len(tokens)))),
        types,
        charsmap if is_unigram else b"",
        adds_prefix=spec.get("add_space_prefix", bool, not is_unigram) or removes_extra_spaces,  # as in llama.cpp
        removes_extra_spaces=removes_extra_spaces,
    )
    added = _added(tokens, types)
    pieces.types = [sp.CONTROL if kind == sp.USER_DEFINED else kind for kind in types]  # both are added tokens here
    return replace(sp.to_definition(pieces, unk_id), added_tokens=added, dialect=Dialect(True) if is_unigram else None)


def _wordpiece(spec: Spec, tokens: list[str], types: list[int], ids: dict[str, int]) -> Definition:
    """GGUF marks the first piece of a word, where BERT marks the others."""
    preset = PRESETS["bert"]
    tokens = [
        token
        if kind != sp.NORMAL or _is_bracketed(token)
        else token[1:]
        if token.startswith(sp.MARKER)
        else f"##{token}"
        for token, kind in zip(tokens, types, strict=True)
    ]
    roles: dict[str, str | None] = {"cls" if role == "bos" else role: tokens[id_] for role, id_ in ids.items()}
    vocab = {token: id_ for id_, token in enumerate(tokens)}
    words = {token: id_ for token, id_ in vocab.items() if types[id_] != sp.USER_DEFINED}  # those are found as typed
    model = WordPiece(words, unk_token=roles.get("unk") or "[UNK]", prefix="##", max_word_length=100)
    added = {vocab[token.content]: token for token in _added(tokens, types)}
    components = preset.components | {"post_processor": wrapping(preset, roles, vocab.get)}
    lowercase = spec.get("normalizer.lowercase", bool, True)
    strip_accents = spec.get("normalizer.strip_accents", bool, lowercase)
    switches = {"lowercase": lowercase, "strip_accents": None if strip_accents == lowercase else strip_accents}
    components["normalizer"] = preset.components["normalizer"] | switches
    return Definition(with_ids(model, added), components, tuple(added.values()), roles)


def _is_bracketed(token: str) -> bool:
    return token.startswith("[") and token.endswith("]")


def _chat_settings(values: dict[str, Any]) -> Json:
    key = "tokenizer.chat_template"
    named = {
        name.removeprefix(key)[1:] or "default": text
        for name, text in values.items()
        if (name + ".").startswith(key + ".")
    }
    if len(named) > 1:
        return {"chat_template": [{"name": name, "template": text} for name, text in named.items()]}
    return {"chat_template": named["default"]} if "default" in named else {}


def _runs_in_llamacpp(pipeline: Pipeline) -> bool:
    model = pipeline.definition.model
    has_pieces = is_scored(pipeline) and model.byte_fallback == is_plain_bpe(model)
    return has_pieces or is_bpe_of_bytes(pipeline) or isinstance(model, WordPiece)


def _obstacle(pipeline: Pipeline) -> str | None:
    model, splitter = pipeline.definition.model, pipeline.components["pre_tokenizer"]
    if (
        isinstance(model, Bpe)
        and pipeline.is_byte_level
        and not model.merge_ids
        and not nearest_rule(splitter, ignores_merges=model.ignore_merges)[1]
    ):
        return f"this split rule, for which llama.cpp has no name ({KNOWN_RECIPES})"
    return normalizer_of_bytes(pipeline)


def _write_gguf(pipeline: Pipeline, name: str) -> Export:
    model, losses, notes = pipeline.definition.model, list[str](), list[str]()
    tokens = tokens_by_id(pipeline)
    types = [_type_of(pipeline, id_) for id_ in range(len(tokens))]
    fields: dict[str, Any]
    if isinstance(model, WordPiece):
        marked = (
            token
            if kind != sp.NORMAL or _is_bracketed(token)
            else token[2:]
            if token.startswith("##")
            else sp.MARKER + token
            for token, kind in zip(tokens, types, strict=True)
        )
        notes.append("llama.cpp has rules of its own for Hangul, combining marks, controls and very long words")
        fields = {"model": "bert", "tokens": list(marked), "token_type": types, "token_type_count": 2}
        fields |= _bert_switches(pipeline)
    elif isinstance(model, Bpe) and pipeline.is_byte_level:
        if model.prefix or model.suffix:
            cannot_hold("GGUF", "byte-level BPE with word markers")
        rule, is_alike = nearest_rule(pipeline.components["pre_tokenizer"], ignores_merges=model.ignore_merges)
        merges, losses = splittable_merges(model.merges, "GGUF")
        losses += [f"llama.cpp has no such split rule; the nearest is {rule.names[0]} ({KNOWN_RECIPES})"] * (
            not is_alike
        )
        losses += ["llama.cpp has no normalizer for byte-level BPE"] * bool(pipeline.components["normalizer"])
        notes += [
            "llama.cpp only approximates this split rule: ids may differ at accented capitals and combining marks"
        ] * rule.is_approximated
        fields = {"model": "gpt2", "pre": rule.names[0], "tokens": tokens, "token_type": types, "merges": merges}
    else:
        fields = _scored_fields(pipeline)
    roles = {role: pipeline.role_id(role) for role in _ROLE_KEYS}
    before, after = pipeline.template.around(True)
    roles |= {"bos": before[0]} if before else {}
    roles |= {"sep" if isinstance(model, WordPiece) else "eos": after[-1]} if after else {}
    for role in _ASSUMED_ROLES.get(fields["model"], ()):
        if roles[role] is None and (spare := _spare_id(pipeline)) is not None:
            roles[role] = spare
        elif roles[role] is None:
            notes.append(
                f"with no special token, llama.cpp takes an ordinary one for {role.upper()}; add one with "
                f"{flag('--special')}"
            )
    fields |= {f"{_ROLE_KEYS[role]}_token_id": id_ for role, id_ in roles.items() if id_ is not None}
    fields |= {} if isinstance(model, WordPiece) else {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    architecture = {"bert": "bert", "t5": "t5"}.get(fields["model"], "llama")  # llama.cpp loads no file without one
    values = {"general.architecture": architecture} | {_PREFIX + key: value for key, value in fields.items()}
    return Export({name: metadata_file(values | _chat_values(pipeline))}, losses, notes)


def _spare_id(pipeline: Pipeline) -> int | None:
    """Return a special token that does no harm as a BOS or an EOS. One that parts documents is best."""
    candidates = (pipeline.token_to_id("<|endoftext|>"), *map(pipeline.role_id, ("eos", "bos", "pad")))
    return next((id_ for id_ in candidates if id_ in pipeline.special_ids), min(pipeline.special_ids, default=None))


def _bert_switches(pipeline: Pipeline) -> dict[str, bool]:
    """Return the keys of the normalizer, where it does not do what llama.cpp assumes."""
    normalizer = pipeline.components["normalizer"] or {}
    lowercase, strip_accents = normalizer.get("lowercase", True), normalizer.get("strip_accents")
    switches = {"lowercase": lowercase, "strip_accents": lowercase if strip_accents is None else strip_accents}
    return {} if all(switches.values()) else {f"normalizer.{key}": value for key, value in switches.items()}


def _type_of(pipeline: Pipeline, id_: int) -> int:
    if id_ in pipeline.added:
        return sp.CONTROL if id_ in pipeline.special_ids else sp.USER_DEFINED
    return sp.NORMAL if id_ in pipeline.tokens else sp.UNUSED


def _scored_fields(pipeline: Pipeline) -> dict[str, Any]:
    pieces = sp.from_pipeline(pipeline, "GGUF")
    if pieces.is_unigram == (sp.BYTE in pieces.types):
        has = "with" if pieces.is_unigram else "without"
        cannot_hold(
            "GGUF", f"{kind_of(pipeline.model)} over characters {has} byte fallback, which llama.cpp cannot run"
        )
    fields: dict[str, Any] = {"model": "t5" if pieces.is_unigram else "llama", "pre": "default", "tokens": pieces.texts}
    fields |= {"scores": pieces.scores, "token_type": pieces.types, "add_space_prefix": pieces.adds_prefix}
    if pieces.is_unigram:
        fields |= {"remove_extra_whitespaces": pieces.removes_extra_spaces}
        fields |= {"precompiled_charsmap": pieces.charsmap} if pieces.charsmap else {}
    return fields


def _chat_values(pipeline: Pipeline) -> dict[str, Any]:
    saved = pipeline.definition.settings.get("chat_template")
    if not isinstance(saved, list):
        return {"tokenizer.chat_template": saved} if isinstance(saved, str) else {}
    named = {str(entry.get("name")): str(entry.get("template")) for entry in saved if isinstance(entry, dict)}
    values: dict[str, Any] = {
        f"tokenizer.chat_template.{name}".removesuffix(".default"): text for name, text in named.items()
    }
    return values | {"tokenizer.chat_templates": [name for name in named if name != "default"]}


GGUF = Format(_read_gguf, _write_gguf, ("path", "preset", "pattern"), holds_model=_runs_in_llamacpp, obstacle=_obstacle)
