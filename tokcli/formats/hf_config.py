"""What transformers keeps beside a tokenizer: tokenizer_config.json and its companions."""

import json
import os
from dataclasses import dataclass, field, replace

from tokcli.core.errors import TokenizerError, quote
from tokcli.engine.pipeline.added_tokens import AddedToken
from tokcli.engine.pipeline.definition import LISTED_TOKENS, Definition
from tokcli.engine.pipeline.spec import Json, Spec, checked_id, refuse
from tokcli.formats.hf_classes import CLASS_OF_MODEL_TYPE, TokenizerClass, class_named
from tokcli.formats.text_files import decode, naming, parse_json, read_utf8
from tokcli.formats.tokenizer_json import ESCAPED_SURROGATE, note_moved_ids, read_added_token
from tokcli.storage import files

CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "generation_config.json",
)
TEMPLATE_DIRECTORY = "additional_chat_templates"
# transformers adds the tokens of these roles in this order.
STANDARD_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
NAMED_TOKENS = "extra_special_tokens"  # a list in transformers 5, and an object of further roles in both versions
_SWITCHES = (
    *("add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case", "keep_accents", "legacy"),
    *("legacy_behaviour", "split_by_punct", "split_special_tokens", "strip_accents", "tokenize_chinese_chars"),
)
CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
CHATML = (
    "{% if tools or messages | selectattr('tool_calls') | list %}"
    "{{ raise_exception('plain ChatML has no place for tools, which need a --chat-template') }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


@dataclass(eq=False, repr=False)
class Config:
    """What a model directory's config files say about its tokenizer."""

    settings: Json = field(default_factory=dict)
    class_name: str | None = None  # from either config, or the usual one of the model type
    model_type: str | None = None
    decoder_start_id: int | None = None
    stop_ids: tuple[int, ...] = ()
    role_tokens: dict[str, AddedToken | None] = field(default_factory=dict)
    listed: list[AddedToken] = field(default_factory=list)  # special tokens with no role
    numbered: list[tuple[int | None, AddedToken]] = field(default_factory=list)
    has_flags: bool = False  # `numbered` is from added_tokens_decoder, whose flags win over a tokenizer.json's

    @property
    def roles(self) -> dict[str, str | None]:
        return {role: token.content if token else None for role, token in self.role_tokens.items()}

    @property
    def known_class(self) -> TokenizerClass | None:
        return class_named(self.class_name)

    @property
    def family(self) -> str | None:
        return self.known_class.family if self.known_class else None

    @property
    def is_empty(self) -> bool:
        return not (self.settings or self.class_name or self.role_tokens or self.listed or self.numbered)

    def switch(self, key: str, default: bool) -> bool:
        return default if self.settings.get(key) is None else bool(self.settings[key])

    def with_class_roles(self, definition: Definition | None = None) -> "Config":
        """Return a copy with the class's own tokens for the roles left open: all, or those that a definition has."""
        usual = self.known_class.roles if self.known_class else {}
        if definition:
            added = {token.content for token in definition.added_tokens}
            usual = {role: text for role, text in usual.items() if text in added or text in definition.model.vocab}
        return replace(self, role_tokens={role: AddedToken(text) for role, text in usual.items()} | self.role_tokens)

    def describe(self, definition: Definition) -> Definition:
        """Give the definition the roles and settings, and leave its ids as they are."""
        definition = replace(definition, decoder_start_id=self.decoder_start_id, stop_ids=self.stop_ids)
        if self.is_empty:
            return definition
        settings = definition.settings | self.settings | {LISTED_TOKENS: [token.content for token in self.listed]}
        settings |= {"tokenizer_class": self.class_name} if self.class_name else {}
        return replace(definition, roles=definition.roles | self.roles, settings=settings, model_type=self.model_type)

    def apply(self, definition: Definition, defaults: tuple[str, ...] = ()) -> Definition:
        """Add the tokens that the definition lacks; then those of `defaults` that the vocabulary has."""
        flagged = {token.content: token for _, token in self.numbered if self.has_flags}
        known = {token.content for token in definition.added_tokens}
        with_roles = filter(None, map(self.role_tokens.get, (*STANDARD_ROLES, *self.role_tokens)))
        in_vocab = [AddedToken(token) for token in defaults if token in definition.model.vocab]
        new: dict[str, AddedToken] = {}
        for token in (*(token for _, token in self.numbered), *with_roles, *self.listed, *in_vocab):
            if token.content not in known:
                new.setdefault(token.content, token)
        old = (_with_flags(token, flagged.get(token.content, token)) for token in definition.added_tokens)
        definition = replace(
            self.describe(definition),
            added_tokens=(*old, *new.values()),
            literal_special=self.switch("split_special_tokens", False),
        )
        note_moved_ids(definition, [entry for entry in self.numbered if entry[1].content in new])
        return definition


def _with_flags(token: AddedToken, flagged: AddedToken) -> AddedToken:
    return flagged._replace(special=token.special or flagged.special)


def read_config(directory: str) -> Config:
    config = Config()
    main, roles, added = (os.path.join(directory, name) for name in CONFIG_FILES[:3])
    if files.is_file(main):
        with naming(main):
            _read_main(read_object(main), config)
    if files.is_file(roles) and not config.numbered:
        with naming(roles):
            _read_roles(read_object(roles), config)
    if files.is_file(added) and not config.numbered:
        with naming(added):
            ids = read_object(added)
            specials = {token.content: token for token in (*config.listed, *config.role_tokens.values()) if token}
            for id_, name in sorted((checked_id(ids.get(name, int), quote(name)), name) for name in ids.value):
                config.numbered.append((id_, specials.get(name, AddedToken(name, normalized=True, special=False))))
    _read_templates(directory, config.settings)
    try:
        _read_model_config(directory, config)
    except TokenizerError:  # beside a whole tokenizer, a file of so common a name may be any program's
        if not (config.class_name or files.is_file(os.path.join(directory, "tokenizer.json"))):
            raise
    config.class_name = config.class_name or CLASS_OF_MODEL_TYPE.get(config.model_type or "")
    return config


def read_model_type(directory: str) -> str | None:
    _read_model_config(directory, config := Config())
    return config.model_type


def _read_model_config(directory: str, config: Config) -> None:
    """Fill in what the model's own configs say, where nothing has said it before."""
    for name in ("config.json", "generation_config.json"):
        if config.decoder_start_id is None and files.is_file(path := os.path.join(directory, name)):
            with naming(path):
                spec = read_object(path)
                config.model_type = config.model_type or spec.optional("model_type", str)
                config.class_name = config.class_name or spec.optional("tokenizer_class", str)
            start = spec.value.get("decoder_start_token_id")  # It may also be a list, with an id for each row.
            config.decoder_start_id = start if type(start) is int and start >= 0 else None
            stops = stops if isinstance(stops := spec.value.get("eos_token_id"), list) else [stops]
            config.stop_ids = tuple(id_ for id_ in stops if type(id_) is int) or config.stop_ids  # The later file wins.


def read_chat_template(path: str) -> str:
    """Read a Jinja file, or JSON that has a "chat_template", as tokenizer_config.json does."""
    with naming(path):
        data = read_utf8(path)
        if path.lower().endswith(".json"):
            return Spec(parse_json(data), "").get("chat_template", str)
        if not data.strip():
            raise TokenizerError("the file is empty; name a Jinja chat template")
        return decode(data, "utf-8")


def read_tools(path: str) -> list[Json]:
    with naming(path):
        tools = parse_json(read_utf8(path))
        tools = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise TokenizerError("this is not a list of tools; give each tool's JSON schema")
        return tools


def read_object(path: str) -> Spec:
    """Python's own parser wrote these files, with numbers such as 10**30 and Infinity that orjson would not keep."""
    data = read_utf8(path)
    if ESCAPED_SURROGATE.search(data):
        parse_json(data)  # it refuses a lone one, which `json` lets through
    try:
        return Spec(json.loads(data.decode()), "")
    except (ValueError, RecursionError):
        return Spec(parse_json(data), "")  # orjson words the error


def _read_templates(directory: str, settings: Json) -> None:
    """Jinja files win over tokenizer_config.json, which wins over the files of a model's processor."""
    more = os.path.join(directory, TEMPLATE_DIRECTORY)
    names = [name for name in files.list_directory(more) if name.endswith(".jinja")] if files.is_directory(more) else []
    paths = {"default": os.path.join(directory, "chat_template.jinja")}
    paths |= {name.removesuffix(".jinja"): os.path.join(more, name) for name in names}
    templates = {}
    for name, path in paths.items():
        if files.is_file(path):
            with naming(path):  # transformers reads these in text mode, which turns every line end into LF
                templates[name] = decode(read_utf8(path), "utf-8").replace("\r\n", "\n").replace("\r", "\n")
    if templates:
        settings["chat_template"] = templates["default"] if list(templates) == ["default"] else templates
    for path in (os.path.join(directory, name) for name in CONFIG_FILES[4:6]):
        if not settings.get("chat_template") and files.is_file(path):
            with naming(path):
                if template := read_object(path).value.get("chat_template"):
                    settings["chat_template"] = template
    if isinstance(named := settings.get("chat_template"), dict):
        settings["chat_template"] = [{"name": name, "template": text} for name, text in named.items()]


def _read_main(spec: Spec, config: Config) -> None:
    _read_roles(spec, config)
    if spec.value.get("added_tokens_decoder"):
        table = spec.child("added_tokens_decoder")
        for key in table.value:
            if not (key.isascii() and key.isdigit() and len(key) < 10):
                refuse(table.path, f"{quote(key)} is not an id")
        keys = sorted(table.value, key=int)
        config.numbered = [(checked_id(int(key), table.path), read_added_token(table.child(key))) for key in keys]
        config.has_flags = True
    for key in _SWITCHES:
        if isinstance(spec.value.get(key), str):  # "false" would count as true
            refuse(key, f"expected true or false, found {quote(spec.value[key])}")
    read = {"added_tokens_decoder", LISTED_TOKENS, NAMED_TOKENS, *(f"{role}_token" for role in config.role_tokens)}
    config.settings |= {key: value for key, value in spec.value.items() if key not in read}
    config.class_name = spec.optional("tokenizer_class", str) or next(iter(own_classes(spec.value)), None)


def own_classes(settings: Json) -> list[str]:
    """A model that brings its own code names a slow class, a fast one or both, each as "module.Class"."""
    auto_map = settings.get("auto_map")
    names = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    return [str(name).rpartition(".")[2] for name in names if name] if isinstance(names, list) else []


def _read_roles(spec: Spec, config: Config) -> None:
    def token(value: object, path: str) -> AddedToken:
        if isinstance(value, str):
            return AddedToken(value)
        return read_added_token(Spec(value, path), special=True)._replace(special=True)

    named = spec.value.get(NAMED_TOKENS)
    named = named if isinstance(named, dict) else {}
    for key, value in (spec.value | named).items():
        role = key.removesuffix("_token")
        is_token = isinstance(value, str) or (isinstance(value, dict) and "content" in value)
        if role == key or key in _SWITCHES or not (role in STANDARD_ROLES or is_token):
            continue
        if value:
            config.role_tokens[role] = token(value, key)
        else:
            config.role_tokens.setdefault(role, None)
    if named:
        config.settings[NAMED_TOKENS] = {key: token(value, key).content for key, value in named.items()}
    unnamed = [token(value, key) for key, value in named.items() if not key.endswith("_token")]
    for key in (LISTED_TOKENS, NAMED_TOKENS):
        values = [] if isinstance(spec.value.get(key), dict) else spec.get(key, list, [])
        unnamed += [token(value, key) for value in values]
    config.listed = list({token.content: token for token in (*config.listed, *unnamed)}.values())
