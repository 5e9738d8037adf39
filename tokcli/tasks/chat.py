"""The task that encodes conversations, with labels on what the assistant says."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import orjson

from tokcli.chat.conversation import BadConversationError, parse_conversation
from tokcli.chat.encoder import ChatEncoder
from tokcli.kernels.rows import RowTemplate
from tokcli.pipeline.pipeline import Pipeline
from tokcli.tasks.conversations import ConversationTask, LabelledIds


class ChatTask(ConversationTask):
    def __init__(
        self,
        pipeline: Pipeline,
        template: RowTemplate,
        *,
        chat_template: str | None,
        tools: Any,
        skips: bool,
        add_generation_prompt: bool = False,
        with_labels: bool = True,
        needs_answer: bool = True,
    ) -> None:
        """Without labels, a conversation may be one to look at; `needs_answer` says that it is to train on."""
        super().__init__(pipeline, template, skips=skips, with_labels=with_labels)
        self._chat = ChatEncoder(pipeline, chat_template)
        self._tools, self._needs_answer, self._has_prompt = tools, needs_answer, add_generation_prompt

    def described_kind(self) -> dict[str, Any]:
        def checksum(value: Any) -> str:
            return hashlib.sha256(orjson.dumps(value)).hexdigest()

        roles = {role: self.pipeline.role_id(role) for role in ("bos", "eos", "pad", "unk")}
        chat = {
            "template": checksum([self._chat.sources, roles, self._chat.printed_date()]),
            "tools": self._tools and checksum(self._tools),
            "add_generation_prompt": self._has_prompt,
        }
        return {"chat": chat}

    def new_labeller(self) -> Callable[[bytes], LabelledIds]:
        encoder = self.plan.new_encoder()

        def label(data: bytes) -> LabelledIds:
            conversation = parse_conversation(data, {"tools": self._tools})
            encoded = self._chat.encode(
                conversation, encoder, add_generation_prompt=self._has_prompt, with_labels=self._with_labels
            )
            lacks_answer = not (self._with_labels or self._has_prompt or conversation.has_answer)
            if lacks_answer and self._needs_answer:
                raise BadConversationError("there is nothing to learn from: the assistant says nothing")
            return LabelledIds(encoded.ids, encoded.labels, lacks_answer)

        return label


def conversation_json(text: bytes) -> bytes:
    """Take what is typed in place of JSON as the user's one message."""
    if text.lstrip().startswith((b"[", b"{")):
        return text
    message = {"role": "user", "content": text.decode(errors="surrogateescape")}
    return json.dumps([message], ensure_ascii=False).encode(errors="surrogateescape")
