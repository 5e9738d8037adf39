"""A model's Jinja chat template, and the variables that it gets.

It runs in Jinja's sandbox, with what transformers gives a template, and with limits on its size and its time.
"""

import json
import os
import re
import time
from datetime import UTC, datetime
from functools import cache, lru_cache
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokcli.core.errors import TokenizerError, UsageError, flag, quote
from tokcli.core.limits import LIMITS
from tokcli.engine.pipeline.pipeline import ROLES, Pipeline
from tokcli.formats.hf_config import CHATML, CHATML_MARKERS
from tokcli.rows.chat.conversation import BadConversationError, Conversation

_DEADLINE = "tokcli_deadline"
_PIECES_AT_A_TIME = 4096
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0"))


class LimitError(Exception):
    """A template has gone over its limit of size or time."""


class Program(NamedTuple):
    """A compiled template that runs under the sandbox's limits."""

    template: jinja2.Template

    def run(self, variables: dict[str, Any]) -> str:
        variables = {
            **self.template.environment.globals,
            **variables,
            _DEADLINE: time.monotonic() + LIMITS.template_seconds,
        }
        pieces = self.template.root_render_func(
            Context(self.template.environment, variables, None, self.template.blocks)
        )
        texts, size = [], 0
        while some := list(islice(pieces, _PIECES_AT_A_TIME)):
            _require_size(size := size + sum(map(len, some)))
            texts.append("".join(some))
        return "".join(texts)


@lru_cache(maxsize=16)
def compile_template(source: str) -> Program:
    environment = _environment()
    try:
        tree = environment.parse(source)
        # A value can grow without end only by being assigned or passed on, and time only by loops and calls.
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _filtered(assignment.node, "tokcli_bounded")
        for block in list(tree.find_all(nodes.AssignBlock)):
            block.filter = _filtered(block.filter, "tokcli_bounded")
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _filtered(loop.iter, "tokcli_timed", nodes.Name(_DEADLINE, "load"))
        tree.set_environment(environment)
        return Program(environment.from_string(tree))
    except jinja2.TemplateSyntaxError as error:
        raise TokenizerError(f"line {error.lineno} of the chat template: {error.message}; mend it") from None
    except (RecursionError, SyntaxError):
        raise TokenizerError("the chat template is nested too deeply; simplify it") from None


@lru_cache(maxsize=16)
def variables_in(source: str) -> frozenset[str]:
    """Return the variables that a template reads."""
    return frozenset(meta.find_undeclared_variables(_environment().parse(source)))


def _filtered(node: Any, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=getattr(node, "lineno", 1))


def _require_size(size: int) -> None:
    if size > LIMITS.template_value:
        raise LimitError(f"makes a value of over {LIMITS.template_value:,} characters or items")


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _require_size(len(value))
    elif isinstance(value, int):
        _require_size(value.bit_length())
    return value


def _timed(value: Any, deadline: float) -> Any:
    if time.monotonic() > deadline:
        raise LimitError(f"takes over {LIMITS.template_seconds:g} seconds for one conversation")
    return value


class _Generation(Extension):
    """transformers' tag for the assistant's part. Labels are found without it, so only its body counts."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _DictMaker:
    """It makes dicts, as `dict` does, but leads to no type whose methods could change one."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> dict[Any, Any]:
        return dict(*arguments, **keywords)


class _Namespace(Namespace):
    """As in transformers, it holds no name with an underscore first, which Python might take for a hook."""

    def __init__(self, /, *arguments: Any, **keywords: Any) -> None:
        super().__init__({_public(name): value for name, value in dict(*arguments, **keywords).items()})

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(_public(name), value)


def _public(name: Any) -> Any:
    if isinstance(name, str) and name.startswith("_"):
        raise SecurityError(f"a namespace cannot hold {name!r}, since the name begins with an underscore")
    return name


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, extended to stop a template that grows too large or runs too long."""

    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for value, count in ((left, right), (right, left))[: 1 + (operator == "*")]:
            is_power = operator == "**" and isinstance(value, int)
            size = value.bit_length() if is_power else len(value) if isinstance(value, str | list | tuple) else 0
            if isinstance(count, int) and size * count > LIMITS.template_value // 4:
                raise SecurityError(f"the result of {operator} would be too large")
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        for argument in (*arguments, *keywords.values()):
            _bounded(argument)
        return _bounded(_timed(super().call(context, function, *arguments, **keywords), context[_DEADLINE]))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja finds `message.role` only after an AttributeError, which is much of a template's time."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


@cache
def _environment() -> jinja2.Environment:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    environment.filters |= {"tojson": _to_json, "tokcli_bounded": _bounded, "tokcli_timed": _timed}
    environment.globals |= {"raise_exception": _raise, "dict": _DictMaker(), "namespace": _Namespace}
    return environment


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    """Renders conversations with a model's template and its special tokens."""

    def __init__(self, source: str, pipeline: Pipeline) -> None:
        self.source, self.prints_time = source, "strftime_now" in source
        self._program = compile_template(source)
        roles = {role: pipeline.role_id(role) for role in (*ROLES, *pipeline.definition.roles)}
        self.tokens = {f"{role}_token": pipeline.tokens[id_] for role, id_ in roles.items() if id_ is not None}
        self.tokens = pipeline.definition.settings.get("extra_special_tokens", {}) | self.tokens

    def render(self, conversation: Conversation, *, add_generation_prompt: bool = False) -> str:
        variables = {
            **self.tokens,
            "strftime_now": conversation.now and conversation.now.strftime,
            **conversation.variables,
        }
        variables["messages"], variables["add_generation_prompt"] = conversation.messages, add_generation_prompt
        try:
            return self._program.run(variables)
        except (LimitError, MemoryError) as error:
            raise TokenizerError(
                f"the chat template {error.args[0] if error.args else 'needs more memory than there is'}; use another"
            ) from None
        except SecurityError as error:
            raise TokenizerError(f"the chat template tries to leave its sandbox ({error}); use another") from None
        except Exception as error:  # a template is a program, and can fail in any way
            problem = " ".join(str(error).split())[:300].rstrip(".")
            cause = "the chat template cannot render them (" + re.sub(r"[0-9]+", "N", problem[:80]) + ")"
            if "NoneType" in problem and variables["tools"] is None and "tools" in variables_in(self.source):
                problem += f"; the template may need tools, which {flag('--tools')} gives"
            raise BadConversationError(
                f"the chat template cannot render this conversation ({problem})", cause
            ) from None


def template_sources(pipeline: Pipeline, chosen: str | None = None) -> dict[str, str]:
    """Return the text of each chat template, by its name. "default" is the usual one, and "tool_use" is for
    conversations with tools.
    """
    if chosen and "{" not in str(chosen):
        raise UsageError(f"the chat template {quote(str(chosen))} has no Jinja in it; give the text of a template")
    saved = chosen or pipeline.definition.settings.get("chat_template")
    if isinstance(saved, list):
        saved = {entry.get("name"): entry.get("template") for entry in saved if isinstance(entry, dict)}
    if not saved and set(CHATML_MARKERS) <= {token.content for token in pipeline.added.values()}:
        saved = CHATML
    named = saved if isinstance(saved, dict) else {"default": saved}
    return {name: source for name, source in named.items() if isinstance(source, str) and source}


def current_time() -> datetime:
    epoch = os.environ.get("SOURCE_DATE_EPOCH")
    try:
        return datetime.fromtimestamp(int(epoch), UTC) if epoch else datetime.now()
    except (ValueError, OverflowError, OSError):
        raise UsageError(f"SOURCE_DATE_EPOCH cannot be {quote(epoch)}; give seconds since 1970") from None
