"""A tokenizer as a GGUF file with no weights."""

from typing import Any

from tokcli.formats.export import Export, cannot_hold, filler, kind_of, tokens_by_id
from tokcli.formats.gguf.metadata import metadata_file
from tokcli.formats.gguf.reader import PREFIX, ROLE_KEYS, is_bracketed
from tokcli.formats.gguf.splits import KNOWN_RECIPES, nearest_rule
from tokcli.formats.hf.bare_files import splittable_merges
from tokcli.formats.sentencepiece import pieces as sp
from tokcli.models.bpe import Bpe
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.pipeline import Pipeline

# Where the file names no token for these, llama.cpp takes a fixed id: for byte-level BPE 11, which is mostly a comma.
_ASSUMED_ROLES = {"gpt2": ("eos", "bos"), "llama": ("eos", "bos"), "t5": ("eos",)}


def write_gguf(pipeline: Pipeline, name: str) -> Export:
    model, losses, notes = pipeline.definition.model, list[str](), list[str]()
    tokens = [filler(id_) if token is None else token for id_, token in enumerate(tokens_by_id(pipeline))]
    types = [_type_of(pipeline, id_) for id_ in range(len(tokens))]
    fields: dict[str, Any]
    if isinstance(model, WordPiece):
        marked = (
            token
            if kind != sp.NORMAL or is_bracketed(token)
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
    roles = {role: pipeline.role_id(role) for role in ROLE_KEYS}
    before, after = pipeline.template.around(True)
    roles |= {"bos": before[0]} if before else {}
    roles |= {"sep" if isinstance(model, WordPiece) else "eos": after[-1]} if after else {}
    for role in _ASSUMED_ROLES.get(fields["model"], ()):
        if roles[role] is None and (spare := _spare_id(pipeline)) is not None:
            roles[role] = spare
        elif roles[role] is None:
            notes.append(
                f"with no special token, llama.cpp takes an ordinary one for {role.upper()}; add one with --special"
            )
    fields |= {f"{ROLE_KEYS[role]}_token_id": id_ for role, id_ in roles.items() if id_ is not None}
    fields |= {} if isinstance(model, WordPiece) else {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    architecture = {"bert": "bert", "t5": "t5"}.get(fields["model"], "llama")  # llama.cpp loads no file without one
    values = {"general.architecture": architecture} | {PREFIX + key: value for key, value in fields.items()}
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
