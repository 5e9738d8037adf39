"""The published chat templates, each with a small vocabulary that has its markers, and transformers as their judge."""

import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from conversations import needed_variables
from support import hf, optional_module, read_json, shared, write_json

import tokcli

COLLECTIONS = ["shared", pytest.param("trl", marks=pytest.mark.slow)]
ROLES = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
_MARKER = re.compile(r"""<[^<>\s"'{}=]{1,40}>|<\|"\|>|\[/?[A-Z_]{3,}\]""")
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


def sources(collection):
    directory = shared("chat-templates") if collection == "shared" else Path(optional_module("trl").__file__).parent
    paths = (path for path in sorted(directory.rglob("*.jinja")) if "_training" not in path.name)
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


class Published(NamedTuple):
    name: str
    source: str
    ours: tokcli.Tokenizer
    oracle: object

    @property
    def variables(self):
        return needed_variables(self.source)

    def render(self, messages, tools=None, prompt=False, **variables):
        """What transformers prints, or None if it cannot."""
        from transformers.utils.chat_template_utils import render_jinja_template

        def with_all_names(message):
            return message | dict.fromkeys(
                ("thinking",) * ("reasoning_content" in message), message.get("reasoning_content")
            )

        options = {"tools": tools, "chat_template": self.source, "add_generation_prompt": prompt}
        try:
            return render_jinja_template(
                [[*map(with_all_names, messages)]], **options, **ROLES, **self.variables, **variables
            )[0][0]
        except Exception:
            return None

    def ids(self, text):
        return self.oracle.encode(text, add_special_tokens=False).ids


def with_markers(trained, directory, source, name="", stops=()):
    """`stops` go into a generation config."""
    document, markers = read_json(trained), {*ROLES.values(), *_MARKER.findall(source), *stops}
    # The tools of these tests spell <name>, which would stay text for us alone.
    markers -= {"<name>", *(token["content"] for token in document["added_tokens"])}
    ids = {token: number for number, token in enumerate(sorted(markers), len(document["model"]["vocab"]))}
    document["added_tokens"] += [{"id": id_, "content": token, "special": True, **_FLAGS} for token, id_ in ids.items()]
    directory.mkdir(exist_ok=True)
    write_json(directory / "tokenizer.json", document)
    write_json(directory / "tokenizer_config.json", {"chat_template": source, **ROLES})
    if stops:
        (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": [ids[token] for token in stops]}))
    return Published(name, source, tokcli.load(directory), hf(directory / "tokenizer.json"))


@cache
def every(collection, trained):
    return [
        with_markers(trained, trained.parent / f"{collection}-{number}", source, name)
        for number, (name, source) in enumerate(sources(collection).items())
    ]


def named(start, trained):
    return next(one for one in every("shared", trained) if start in one.name)
