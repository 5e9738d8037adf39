"""The tokenizer in a GGUF file, as llama.cpp runs it with special tokens parsed."""

from dataclasses import replace
from typing import Any

from tokcli.errors import TokenizerError, UsageError
from tokcli.formats import pieces as sp
from tokcli.formats.bare_files import splittable_merges
from tokcli.formats.export import Export, cannot_hold, filler, kind_of, tokens_by_id
from tokcli.formats.gguf_file import metadata_file, read_metadata
from tokcli.formats.gguf_splits import SplitRule, nearest_rule, rule_named
from tokcli.formats.model_json import checked_merge_ids
from tokcli.models.bpe import Bpe
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.added_tokens import AddedToken
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.dialect import Dialect
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.presets import PRESETS, byte_level, template_around, wrapping
from tokcli.pipeline.spec import Json, Spec, refuse

_PREFIX = "tokenizer.ggml."
_ROLE_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}  # sic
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
        {key.removeprefix(_PREFIX): value for key, value in values.items() if key.startswith(_PREFIX)}, _PREFIX[:-1]
    )
    if "tokens" not in spec.value:
        raise TokenizerError("this GGUF file holds no tokenizer; of a model in several parts, name the first")
    kind, tokens = spec.choice("model", _DEFAULT_ROLES), _listed(spec, "tokens", str, [])
    if kind != "gpt2" and (preset or pattern):
        raise UsageError(f"{path} holds its whole tokenizer; leave out --preset and --pattern")
    types = _listed(spec, "token_type", int, [sp.NORMAL] * len(tokens))
    ids = _DEFAULT_ROLES[kind] | {
        role: spec.value[f"{key}_token_id"] for role, key in _ROLE_KEYS.items() if f"{key}_token_id" in spec.value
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
    vocab = {token: id_ for id_, token in enumerate(tokens)}
    merges = checked_merge_ids(vocab, spec.get("merges", list), "", lambda index: f"{spec.path}.merges[{index}]")
    rule = rule or SplitRule((), (pattern or "",))
    pre_tokenizer = PRESETS[preset].components.get("pre_tokenizer") if preset and not pattern else rule.pre_tokenizer
    model = Bpe(vocab, merges, ignore_merges=rule.ignores_merges)
    return Definition(model, {"pre_tokenizer": pre_tokenizer, "decoder": byte_level()}, _added(tokens, types))


def _scored(spec: Spec, tokens: list[str], types: list[int], unk_id: int | None, model_name: str) -> Definition:
    is_unigram = spec.value["model"] == "t5"
    pieces = sp.Pieces(
        is_unigram,
        tokens,
        _listed(spec, "scores", float, [0.0] * len(tokens)),
        types,
        bytes(spec.value.get("precompiled_charsmap", b"")) if is_unigram else b"",
        adds_prefix=spec.get("add_space_prefix", bool, not is_unigram),
        removes_extra_spaces=is_unigram and spec.get("remove_extra_whitespaces", bool, False),
    )
    added = _added(tokens, types)
    if "phi-3" in model_name or "phi3" in model_name:  # llama.cpp goes by the model's name for this
        added = tuple(token._replace(rstrip=token.content not in ("<unk>", "<s>", "<|endoftext|>")) for token in added)
    return replace(sp.to_definition(pieces, unk_id), added_tokens=added, dialect=Dialect(True) if is_unigram else None)


def _wordpiece(tokens: list[str], types: list[int], ids: dict[str, int]) -> Definition:
    """GGUF marks the first piece of a word, where BERT marks the others. llama.cpp always lower-cases."""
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
    model = WordPiece(vocab, unk_token=roles.get("unk") or "[UNK]", prefix="##", max_word_length=100)
    components = preset.components | {"post_processor": wrapping(preset, roles, vocab.get)}
    return Definition(model, components, _added(tokens, types), roles)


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


def write_gguf(pipeline: Pipeline, name: str) -> Export:
    model, losses, notes = pipeline.definition.model, list[str](), list[str]()
    tokens = [filler(id_) if token is None else token for id_, token in enumerate(tokens_by_id(pipeline))]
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
        notes.append("llama.cpp strips accents in a way of its own: ids may differ for Hangul and combining marks")
        fields = {"model": "bert", "tokens": list(marked), "token_type": types, "token_type_count": 2}
    elif isinstance(model, Bpe) and pipeline.is_byte_level:
        if model.prefix or model.suffix:
            cannot_hold("GGUF", "byte-level BPE with word markers")
        rule, is_alike = nearest_rule(pipeline.components["pre_tokenizer"], ignores_merges=model.ignore_merges)
        merges, losses = splittable_merges(model.merges, "GGUF")
        losses += [f"llama.cpp has no such split rule; the nearest is {rule.names[0]}"] * (not is_alike)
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
    fields |= {f"{_ROLE_KEYS[role]}_token_id": id_ for role, id_ in roles.items() if id_ is not None}
    fields |= {} if isinstance(model, WordPiece) else {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    architecture = {"bert": "bert", "t5": "t5"}.get(fields["model"], "llama")  # llama.cpp loads no file without one
    values = {"general.architecture": architecture} | {_PREFIX + key: value for key, value in fields.items()}
    return Export({name: metadata_file(values | _chat_values(pipeline))}, losses, notes)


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
