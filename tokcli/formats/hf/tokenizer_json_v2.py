"""The version 2.0 files that tokenizers 1.x saves, respelled as version 1.0."""

from typing import Any

from tokcli.errors import TokenizerError
from tokcli.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.pipeline.presets import byte_level, sequence
from tokcli.pipeline.spec import Json, Spec, refuse
from tokcli.text.pattern_syntax import Parser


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


def _is_split(stage: Any, pattern: Json, behavior: str) -> bool:
    wanted = {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}
    return isinstance(stage, dict) and {"behavior": "Isolated", "invert": False} | stage == wanted


def _pre_tokenizer(spec: Spec, splitter: Any) -> Json | None:
    is_sequence = isinstance(splitter, dict) and isinstance(splitter.get("pretokenizers"), list)
    stages = list(splitter["pretokenizers"]) if is_sequence else [] if splitter is None else [splitter]
    if spec.child("model").get("byte_level", bool, False):
        use_regex = bool(stages) and _is_split(stages[-1], {"Regex": GPT2_PATTERN}, "Isolated")
        stages[len(stages) - use_regex :] = [byte_level(use_regex=use_regex)]
    if spec.value.get("piece_normalizer") is not None:
        stages = _after_piece_normalizer(spec.child("piece_normalizer"), stages)
    return sequence("pretokenizers", stages)


def _after_piece_normalizer(spec: Spec, stages: list[Json]) -> list[Json]:
    if spec.kind(("Metaspace", "PrefixSpace"), {}) == "PrefixSpace":
        if stages[:1] in ([byte_level()], [byte_level(use_regex=False)]):
            return [stages[0] | {"add_prefix_space": True}, *stages[1:]]
        return [
            {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False},
            *stages,
        ]
    marker, scheme = (
        spec.char("replacement", "▁"),
        spec.choice("prepend", ("always", "first", "never"), "always"),
    )
    splits = bool(stages) and _is_split(stages[0], {"String": marker}, "MergedWithNext")
    stages = [
        {"type": "Metaspace", "replacement": marker, "prepend_scheme": scheme, "split": splits},
        *stages[splits:],
    ]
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
    template: Json = {"type": "TemplateProcessing", "single": [], "pair": [], "special_tokens": {}}
    defaults: Json = {"single": [{"seq": "A"}], "pair": [{"seq": "A"}, {"seq": "B", "type_id": 1}]}
    for layout, default in defaults.items():
        for item in spec.children(layout, default):
            type_id = item.get("type_id", int, 0)
            if "seq" in item.value:
                template[layout].append({"Sequence": {"id": item.choice("seq", ("A", "B")), "type_id": type_id}})
                continue
            for id_ in item.get("ids", list):
                if type(id_) is not int or id_ not in names:
                    refuse(item.path_of("ids"), f"no token has the id {id_!r}")
                template[layout].append({"SpecialToken": {"id": names[id_], "type_id": type_id}})
                template["special_tokens"][names[id_]] = {
                    "id": names[id_],
                    "ids": [id_],
                    "tokens": [names[id_]],
                }
    return template
