"""The tokenizer in a GGUF file, as llama.cpp runs it with special tokens parsed."""

from dataclasses import replace
from typing import Any

from tokcli.errors import TokenizerError, UsageError
from tokcli.formats.export import filler
from tokcli.formats.gguf.metadata import read_metadata
from tokcli.formats.gguf.splits import SplitRule, rule_named
from tokcli.formats.hf.model_json import checked_merge_ids
from tokcli.formats.sentencepiece import pieces as sp
from tokcli.models.bpe import Bpe
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.added_tokens import AddedToken, with_ids
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.dialect import Dialect
from tokcli.pipeline.presets import PRESETS, byte_level, template_around, wrapping
from tokcli.pipeline.spec import Json, Spec, refuse

PREFIX = "tokenizer.ggml."
ROLE_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}  # sic
# What llama.cpp assumes where the file is silent.
_DEFAULT_ROLES: dict[str, dict[str, int]] = {
    "gpt2": {},
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
}


def read_gguf(path: str, preset: str | None, pattern: str | None) -> Definition:
    values = read_metadata(path).values
    spec = Spec(
        {key.removeprefix(PREFIX): value for key, value in values.items() if key.startswith(PREFIX)}, PREFIX[:-1]
    )
    if "tokens" not in spec.value:
        raise TokenizerError("this GGUF file holds no tokenizer; of a model in several parts, name the first")
    kind, tokens = spec.choice("model", _DEFAULT_ROLES), _listed(spec, "tokens", str, [])
    if kind != "gpt2" and (preset or pattern):
        raise UsageError(f"{path} holds its whole tokenizer; leave out --preset and --pattern")
    types = _listed(spec, "token_type", int, [sp.NORMAL] * len(tokens))
    ids = _DEFAULT_ROLES[kind] | {
        role: spec.value[f"{key}_token_id"] for role, key in ROLE_KEYS.items() if f"{key}_token_id" in spec.value
    }
    ids = {role: id_ for role, id_ in ids.items() if type(id_) is int and 0 <= id_ < len(tokens)}
    adds_bos = kind == "llama"
    if kind == "bert":
        definition = _wordpiece(tokens, types, ids)
    elif kind == "gpt2":
        rule = None if preset or pattern else rule_named(spec.optional("pre", str))
        definition, adds_bos = _byte_level(spec, tokens, types, rule, preset, pattern), bool(rule and rule.adds_bos)
    else:
        definition = _scored(spec, tokens, types, ids.get("unk"), str(values.get("general.name", "")).lower())
    if kind != "bert":
        wanted = {
            "bos": spec.get("add_bos_token", bool, adds_bos),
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


def _byte_level(
    spec: Spec, tokens: list[str], types: list[int], rule: SplitRule | None, preset: str | None, pattern: str | None
) -> Definition:
    gaps = {id_ for id_, kind in enumerate(types[:-1]) if kind == sp.UNUSED and tokens[id_] == filler(id_)}
    vocab = {token: id_ for id_, token in enumerate(tokens) if id_ not in gaps}
    merges = checked_merge_ids(vocab, spec.get("merges", list), "", lambda index: f"{spec.path}.merges[{index}]")
    rule = rule or SplitRule((), (pattern or "",))
    pre_tokenizer = PRESETS[preset].components.get("pre_tokenizer") if preset and not pattern else rule.pre_tokenizer
    model = Bpe(vocab, merges, ignore_merges=rule.ignores_merges)
    return Definition(model, {"pre_tokenizer": pre_tokenizer, "decoder": byte_level()}, _added(tokens, types))


def _scored(spec: Spec, tokens: list[str], types: list[int], unk_id: int | None, model_name: str) -> Definition:
    is_unigram, charsmap = spec.value["model"] == "t5", spec.value.get("precompiled_charsmap", b"")
    if not isinstance(charsmap, bytes):
        refuse(spec.path_of("precompiled_charsmap"), "this is not an array of bytes")
    removes_extra_spaces = is_unigram and spec.get("remove_extra_whitespaces", bool, False)
    pieces = sp.Pieces(
        is_unigram,
        tokens,
        _listed(spec, "scores", float, [0.0] * len(tokens)),
        types,
        charsmap if is_unigram else b"",
        adds_prefix=spec.get("add_space_prefix", bool, not is_unigram) or removes_extra_spaces,  # as in llama.cpp
        removes_extra_spaces=removes_extra_spaces,
    )
    added = _added(tokens, types)
    if "phi-3" in model_name or "phi3" in model_name:  # llama.cpp goes by the model's name for this
        added = tuple(token._replace(rstrip=token.content not in ("<unk>", "<s>", "<|endoftext|>")) for token in added)
    pieces.types = [sp.CONTROL if kind == sp.USER_DEFINED else kind for kind in types]  # both are added tokens here
    return replace(sp.to_definition(pieces, unk_id), added_tokens=added, dialect=Dialect(True) if is_unigram else None)


def _wordpiece(tokens: list[str], types: list[int], ids: dict[str, int]) -> Definition:
    """GGUF marks the first piece of a word, where BERT marks the others. llama.cpp always lower-cases."""
    preset = PRESETS["bert"]
    tokens = [
        token
        if kind != sp.NORMAL or is_bracketed(token)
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
    return Definition(with_ids(model, added), components, tuple(added.values()), roles)


def is_bracketed(token: str) -> bool:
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
