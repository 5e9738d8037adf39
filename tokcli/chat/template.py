"""A model's Jinja chat template, run in a sandbox with what transformers gives it."""

import json
import os
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokcli.chat.conversation import BadConversationError, Conversation
from tokcli.errors import TokenizerError, UsageError, quote
from tokcli.pipeline.pipeline import ROLES, Pipeline

CHATML = (
    "{% if tools or messages | selectattr('tool_calls') | list %}"
    "{{ raise_exception('plain ChatML has no place for tools, which need a --chat-template') }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_LARGEST_RESULT = 1 << 24  # characters, items or bits that one * or ** may make


class ChatTemplate:
    def __init__(self, source: str, pipeline: Pipeline) -> None:
        self.source = source
        self._compiled = compile_template(source)
        roles = {role: pipeline.role_id(role) for role in (*ROLES, *pipeline.definition.roles)}
        self.tokens = {f"{role}_token": pipeline.tokens[id_] for role, id_ in roles.items() if id_ is not None}
        self.tokens = pipeline.definition.settings.get("extra_special_tokens", {}) | self.tokens

    def render(self, conversation: Conversation, now: datetime, *, add_generation_prompt: bool = False) -> str:
        """`now` is given, since the renderings of one conversation are compared."""
        variables = self.tokens | {"strftime_now": now.strftime} | conversation.variables
        try:
            return self._compiled.render(
                variables, messages=conversation.messages, add_generation_prompt=add_generation_prompt
            )
        except SecurityError as error:
            raise TokenizerError(f"the chat template tries to leave its sandbox ({error}); use another") from None
        except Exception as error:  # a template is a program, and can fail in any way
            problem = " ".join(str(error).split())[:300].rstrip(".")
            raise BadConversationError(f"the chat template cannot render this conversation ({problem})") from None


def template_sources(pipeline: Pipeline, chosen: str | None = None) -> dict[str, str]:
    """By name. "default" is there always, and "tool_use" if conversations with tools have one of their own."""
    saved = chosen or pipeline.definition.settings.get("chat_template")
    if isinstance(saved, list):
        saved = {entry.get("name"): entry.get("template") for entry in saved if isinstance(entry, dict)}
    if not saved and {"<|im_start|>", "<|im_end|>"} <= {token.content for token in pipeline.added.values()}:
        saved = CHATML
    named = saved if isinstance(saved, dict) else {"default": saved}
    sources = {name: source for name, source in named.items() if isinstance(source, str) and source}
    if "default" not in sources:
        raise TokenizerError("this tokenizer has no chat template; name an instruction-tuned model, or --chat-template")
    return sources


def current_time() -> datetime:
    epoch = os.environ.get("SOURCE_DATE_EPOCH")
    try:
        return datetime.fromtimestamp(int(epoch), UTC) if epoch else datetime.now()
    except (ValueError, OverflowError, OSError):
        raise UsageError(f"SOURCE_DATE_EPOCH cannot be {quote(epoch)}; give seconds since 1970") from None


@lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    try:
        return _environment().from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise TokenizerError(f"line {error.lineno} of the chat template: {error.message}; mend it") from None
    except (RecursionError, SyntaxError):
        raise TokenizerError("the chat template is nested too deeply; simplify it") from None


class _Generation(Extension):
    """transformers' tag for the assistant's part. Labels are found without it, so only its body counts."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for value, count in ((left, right), (right, left))[: 1 + (operator == "*")]:
            is_power = operator == "**" and isinstance(value, int)
            size = value.bit_length() if is_power else len(value) if isinstance(value, str | list | tuple) else 0
            if isinstance(count, int) and size * count > _LARGEST_RESULT:
                raise SecurityError(f"the result of {operator} would be too large")
        return super().call_binop(context, operator, left, right)


@cache
def _environment() -> jinja2.Environment:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    return environment


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
