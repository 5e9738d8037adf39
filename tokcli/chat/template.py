"""A model's Jinja chat template, and the variables that it gets."""

import os
import re
from datetime import UTC, datetime

from jinja2.exceptions import SecurityError

from tokcli.chat.conversation import BadConversationError, Conversation
from tokcli.chat.sandbox import LimitError, compile_template, variables_in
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


class ChatTemplate:
    """Renders conversations with a model's template and its special tokens."""

    def __init__(self, source: str, pipeline: Pipeline) -> None:
        self.source, self.prints_time = source, "strftime_now" in source
        self._program = compile_template(source)
        roles = {role: pipeline.role_id(role) for role in (*ROLES, *pipeline.definition.roles)}
        self.tokens = {f"{role}_token": pipeline.tokens[id_] for role, id_ in roles.items() if id_ is not None}
        self.tokens = pipeline.definition.settings.get("extra_special_tokens", {}) | self.tokens

    def render(self, conversation: Conversation, now: datetime, *, add_generation_prompt: bool = False) -> str:
        """`now` is given, since the renderings of one conversation are compared."""
        variables = {**self.tokens, "strftime_now": now.strftime, **conversation.variables}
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
            if "NoneType" in problem and variables["tools"] is None and "tools" in variables_in(self.source):
                problem += "; the template may need tools, which --tools gives"
            cause = "the chat template cannot render them (" + re.sub(r"[0-9]+", "N", problem[:80]) + ")"
            raise BadConversationError(
                f"the chat template cannot render this conversation ({problem})", cause
            ) from None


def template_sources(pipeline: Pipeline, chosen: str | None = None) -> dict[str, str]:
    """Return the text of each chat template, by its name. "default" is the usual one, and "tool_use" is for
    conversations with tools.
    """
    saved = chosen or pipeline.definition.settings.get("chat_template")
    if isinstance(saved, list):
        saved = {entry.get("name"): entry.get("template") for entry in saved if isinstance(entry, dict)}
    if not saved and {"<|im_start|>", "<|im_end|>"} <= {token.content for token in pipeline.added.values()}:
        saved = CHATML
    named = saved if isinstance(saved, dict) else {"default": saved}
    return {name: source for name, source in named.items() if isinstance(source, str) and source}


def current_time() -> datetime:
    epoch = os.environ.get("SOURCE_DATE_EPOCH")
    try:
        return datetime.fromtimestamp(int(epoch), UTC) if epoch else datetime.now()
    except (ValueError, OverflowError, OSError):
        raise UsageError(f"SOURCE_DATE_EPOCH cannot be {quote(epoch)}; give seconds since 1970") from None
