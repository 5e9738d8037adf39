"""The version 2.0 files, which only tokenizers 1.x reads and saves, respelled as version 1.0 and from it."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tokcli.core.errors import TokenizerError
from tokcli.engine.pipeline.pipeline import ROLES, Pipeline
from tokcli.engine.pipeline.post_processors import Inserted, Item, Slot, template_of
from tokcli.engine.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.engine.pipeline.presets import byte_level, metaspace, sequence, split, split_before, stages
from tokcli.engine.pipeline.spec import Json, Spec, refuse
from tokcli.engine.text.pattern_syntax import Parser
from tokcli.formats.registry import cannot_hold

_FORMAT = "version 2.0"


def as_version_1(spec: Spec) -> tuple[Json, dict[str, str | None]]:
    """Return the document, and the roles that it names."""
    document = {key: value for key, value in spec.value.items() if key not in ("piece_normalizer", "role_to_token")}
    for name in ("normalizer", "pre_tokenizer", "decoder"):
        document[name] = _with_plain_patterns(document.get(name), name)
    document["pre_tokenizer"] = _pre_tokenizer(spec, document["pre_tokenizer"])
    if document.get("post_processor") is not None:
        document["post_processor"] = _template(spec.child("post_processor"), _token_names(spec))
    roles = (spec.optional("role_to_token", dict) or {}).items()
    return document, {role.removesuffix("_token"): token for role, token in roles if isinstance(token, str)}


def _with_plain_patterns(value: Any, path: str) -> Any:
    if isinstance(value, list):
        return [_with_plain_patterns(item, f"{path}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if not isinstance(Spec(value, path).value.get("Regex"), dict):
        return {key: _with_plain_patterns(item, f"{path}.{key}") for key, item in value.items()}
    regex = Spec(value, path).child("Regex")
    source = regex.get("pattern", str)
    if regex.choice("syntax", ("fancy_regex", "oniguruma"), "fancy_regex") == "oniguruma":
        return {"Regex": source}
    try:
        return {"Regex": Parser(source, fancy=True).respell()}
    except TokenizerError as error:
        raise TokenizerError(f"{path}: {error}") from None


def _is_split(stage: Any, wanted: Json) -> bool:
    return isinstance(stage, dict) and {"behavior": "Isolated", "invert": False} | stage == wanted


def _pre_tokenizer(spec: Spec, splitter: Any) -> Json | None:
    is_sequence = isinstance(splitter, dict) and isinstance(splitter.get("pretokenizers"), list)
    stages = list(splitter["pretokenizers"]) if is_sequence else [] if splitter is None else [splitter]
    if spec.child("model").get("byte_level", bool, False):
        use_regex = bool(stages) and _is_split(stages[-1], split(GPT2_PATTERN))
        stages[len(stages) - use_regex :] = [byte_level(use_regex=use_regex)]
    if spec.value.get("piece_normalizer") is not None:
        stages = _after_piece_normalizer(spec.child("piece_normalizer"), stages)
    return sequence("pretokenizers", stages)


def _after_piece_normalizer(spec: Spec, stages: list[Json]) -> list[Json]:
    if spec.kind(("Metaspace", "PrefixSpace"), {}) == "PrefixSpace":
        if stages[:1] in ([byte_level()], [byte_level(use_regex=False)]):
            return [stages[0] | {"add_prefix_space": True}, *stages[1:]]
        return [metaspace("always", split=False, marker=" "), *stages]
    marker, scheme = spec.char("replacement", "▁"), spec.choice("prepend", ("always", "first", "never"), "always")
    splits = bool(stages) and _is_split(stages[0], split_before(marker))
    stages = [metaspace(scheme, split=splits, marker=marker), *stages[splits:]]
    if spec.choice("whitespace_match", ("only_space", "any_unicode"), "only_space") == "only_space":
        return stages
    if scheme != "always" or not splits:
        remedy = 'tokcli runs it only with prepend "always" and a split on the replacement'
        refuse(spec.path_of("whitespace_match"), "any_unicode has no version 1.0 equal here", remedy)
    return [{"type": "WhitespaceSplit"}, *stages]


def _token_names(spec: Spec) -> dict[int, str]:
    vocab = spec.child("model").value.get("vocab")
    names = {id_: token for token, id_ in vocab.items() if type(id_) is int} if isinstance(vocab, dict) else {}
    if isinstance(vocab, list):
        names = {id_: str(entry[0]) for id_, entry in enumerate(vocab) if isinstance(entry, list) and entry}
    return names | {token.get("id", int): token.get("content", str) for token in spec.children("added_tokens", [])}


def _template(spec: Spec, names: dict[int, str]) -> Json:
    spec.kind(("TemplateProcessing",), {})

    def items(layout: str, default: list[Json]) -> Iterator[Item]:
        for item in spec.children(layout, default):
            type_id = item.get("type_id", int, 0)
            if "seq" in item.value:
                yield Slot("AB".index(item.choice("seq", ("A", "B"))), type_id)
                continue
            for id_ in item.get("ids", list):
                if type(id_) is not int or id_ not in names:
                    refuse(item.path_of("ids"), f"no token has the id {id_!r}")
                yield Inserted(id_, names[id_], type_id)

    pair: list[Json] = [{"seq": "A"}, {"seq": "B", "type_id": 1}]
    return template_of(list(items("single", pair[:1])), list(items("pair", pair)))


def as_version_2(document: Json, pipeline: Pipeline) -> Json:
    splitters, piece_normalizer = _without_metaspace(stages(document["pre_tokenizer"], "pretokenizers"))
    if splitters and splitters[-1]["type"] == "ByteLevel" and document["model"]["type"] == "BPE":
        spelling = splitters.pop()
        if spelling["add_prefix_space"]:
            if splitters or piece_normalizer:
                cannot_hold(_FORMAT, "a prefix space after another pre-tokenizer")
            piece_normalizer = {"type": "PrefixSpace"}
        splitters += [split(GPT2_PATTERN)] * spelling["use_regex"]
        document["model"]["byte_level"] = True
    for stage in splitters:
        if stage["type"] in ("ByteLevel", "Metaspace"):
            cannot_hold(_FORMAT, f"{stage['type']} at this place among the pre-tokenizers")
    document["pre_tokenizer"] = sequence("pretokenizers", splitters)
    roles = {role: pipeline.role_id(role) for role in (*ROLES, *pipeline.definition.roles)}
    return document | {
        "version": "2.0",
        **{key: _with_syntax(document[key]) for key in ("normalizer", "pre_tokenizer", "decoder")},
        "piece_normalizer": piece_normalizer,
        "post_processor": _template_of(pipeline) if document["post_processor"] else None,
        "added_tokens": [token | {"control": False} for token in document["added_tokens"]],
        "role_to_token": {f"{role}_token": pipeline.tokens[id_] for role, id_ in roles.items() if id_ is not None}
        or None,
    }


def _without_metaspace(splitters: list[Json]) -> tuple[list[Json], Json | None]:
    """A leading Metaspace becomes the piece normalizer, and a split if it has one."""
    is_any_space = [stage["type"] for stage in splitters[:2]] == ["WhitespaceSplit", "Metaspace"]
    first, *rest = splitters[is_any_space:] or [{"type": ""}]
    if first["type"] != "Metaspace" or (is_any_space and not (first["prepend_scheme"] == "always" and first["split"])):
        return splitters, None
    normalizer = {
        "type": "Metaspace",
        "replacement": first["replacement"],
        "prepend": first["prepend_scheme"],
        "whitespace_match": "any_unicode" if is_any_space else "only_space",
    }
    return [split_before(first["replacement"])] * first["split"] + rest, normalizer


def _with_syntax(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_syntax, value))
    if not isinstance(value, dict):
        return value
    if "Regex" in value:
        return {"Regex": {"pattern": value["Regex"], "syntax": "oniguruma"}}
    return {key: _with_syntax(item) for key, item in value.items()}


def _template_of(pipeline: Pipeline) -> Json:
    template: Json = {"type": "TemplateProcessing", "single": [], "pair": []}
    for count, layout in enumerate(("single", "pair"), 1):
        items = pipeline.template.items(count, True)
        for (is_inserted, type_id), run in groupby(items, lambda item: (isinstance(item, Inserted), item.type_id)):
            firsts = [item[0] for item in run]  # ids, or the numbers of texts
            parts = [{"ids": firsts}] if is_inserted else [{"seq": "AB"[number]} for number in firsts]
            template[layout] += [part | {"type_id": type_id} for part in parts]
    return template
