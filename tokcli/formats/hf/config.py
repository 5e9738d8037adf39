"""What transformers keeps beside a tokenizer: tokenizer_config.json and its companions."""

import os
from dataclasses import dataclass, field, replace

from tokcli.errors import TokenizerError, quote
from tokcli.formats.hf.tokenizer_json import read_added_token, warn_of_moved_ids
from tokcli.formats.text_files import decode, naming, parse_json, read_utf8
from tokcli.pipeline.added_tokens import AddedToken
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.spec import Json, Spec, refuse
from tokcli.storage import files

CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_EXTRA_SPECIALS = ("additional_special_tokens", "extra_special_tokens")


@dataclass
class Config:
    settings: Json = field(default_factory=dict)
    roles: dict[str, str | None] = field(default_factory=dict)
    numbered: list[tuple[int | None, AddedToken]] = field(default_factory=list)
    named: list[AddedToken] = field(default_factory=list)  # by a role or in a list, with no id

    def apply(self, definition: Definition, defaults: tuple[str, ...] = ()) -> Definition:
        """Add the tokens that the definition lacks; then those of `defaults` that the vocabulary has."""
        known = {token.content for token in definition.added_tokens}
        in_vocab = [AddedToken(token) for token in defaults if token in definition.model.vocab]
        new: dict[str, AddedToken] = {}
        for token in (*(token for _, token in self.numbered), *self.named, *in_vocab):
            if token.content not in known:
                new.setdefault(token.content, token)
        definition = replace(
            definition,
            added_tokens=(*definition.added_tokens, *new.values()),
            roles=definition.roles | self.roles,
            settings=self.settings,
        )
        warn_of_moved_ids(definition, [entry for entry in self.numbered if entry[1].content in new])
        return definition


def read_config(directory: str) -> Config:
    config = Config()
    main, roles, added, template = (os.path.join(directory, name) for name in CONFIG_FILES)
    if files.is_file(main):
        with naming(main):
            _read_main(Spec(parse_json(read_utf8(main)), ""), config)
    if files.is_file(roles) and not config.numbered:
        with naming(roles):
            _read_roles(Spec(parse_json(read_utf8(roles)), ""), config)
    if files.is_file(added) and not config.numbered:
        with naming(added):
            ids = Spec(parse_json(read_utf8(added)), "")
            specials = {token.content: token for token in config.named}
            for id_, name in sorted((ids.get(name, int), name) for name in ids.value):
                config.numbered.append((id_, specials.get(name, AddedToken(name, normalized=True, special=False))))
    if files.is_file(template):
        with naming(template):
            config.settings["chat_template"] = read_utf8(template).decode(errors="replace")
    return config


def read_chat_template(path: str) -> str:
    """A Jinja file; or JSON that has one as "chat_template", as tokenizer_config.json does."""
    with naming(path):
        data = read_utf8(path)
        if path.lower().endswith(".json"):
            return Spec(parse_json(data), "").get("chat_template", str)
        if not data.strip():
            raise TokenizerError("the file is empty; name a Jinja chat template")
        return decode(data, "utf-8")


def _read_main(spec: Spec, config: Config) -> None:
    _read_roles(spec, config)
    if spec.value.get("added_tokens_decoder"):
        table = spec.child("added_tokens_decoder")
        for key in table.value:
            if not (key.isascii() and key.isdigit()):
                refuse(table.path, f"{quote(key)} is not an id")
        config.numbered = [(int(key), read_added_token(table.child(key))) for key in sorted(table.value, key=int)]
    read = {"added_tokens_decoder", *_EXTRA_SPECIALS, *(f"{role}_token" for role in _ROLES)}
    config.settings = {key: value for key, value in spec.value.items() if key not in read}


def _read_roles(spec: Spec, config: Config) -> None:
    def token(value: object, path: str) -> AddedToken:
        if isinstance(value, str):
            return AddedToken(value)
        return read_added_token(Spec(value, path), special=True)._replace(special=True)

    for role in _ROLES:
        key = f"{role}_token"
        if spec.value.get(key):
            config.named.append(token(spec.value[key], key))
            config.roles[role] = config.named[-1].content
        elif key in spec.value:
            config.roles.setdefault(role, None)
    for key in _EXTRA_SPECIALS:
        listed = spec.value.get(key)
        values = listed.values() if isinstance(listed, dict) else spec.get(key, list, [])
        config.named += [token(value, key) for value in values]
