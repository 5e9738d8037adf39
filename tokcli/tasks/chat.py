"""The task that encodes conversations, with labels on what the assistant says."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import orjson

from tokcli.calls.encoding import TextEncoder
from tokcli.chat.conversation import BadConversationError, Conversation, Preference
from tokcli.chat.encoder import SAYS_NOTHING, ChatEncoder, ChatOptions, Prepared
from tokcli.chat.layouts import Example, parse_example, plain
from tokcli.chat.tokens import Tokens
from tokcli.corpus.options import BOTH_SIDES
from tokcli.errors import InputError, TokcliError
from tokcli.pipeline.pipeline import Pipeline
from tokcli.rows.fit import Rule
from tokcli.tasks.conversations import ConversationTask, Labelled, attempt


class ChatTask(ConversationTask):
    """Renders each record's conversation with the chat template, and gives its ids and labels."""

    def __init__(
        self,
        pipeline: Pipeline,
        rule: Rule,
        options: ChatOptions,
        *,
        chat_template: str | None,
        tools: Any,
        skips: bool,
        allow_special: Sequence[str] = (),
        needs_answer: bool = True,
        no_pairs: str | None = None,
    ) -> None:
        """Without labels, a conversation may be one to look at; `needs_answer` says that it is to train on.

        `no_pairs` is the reason why a preference pair cannot be taken, if there is one.
        """
        super().__init__(pipeline, rule, skips=skips, with_labels=options.with_labels)
        self._chat = ChatEncoder(TextEncoder(pipeline), chat_template, allow_special)
        self._allowed = sorted(set(allow_special))
        self._options, self._tools, self._needs_answer, self._no_pairs = options, plain(tools), needs_answer, no_pairs

    def described_kind(self) -> dict[str, Any]:
        def checksum(value: Any) -> str:
            return hashlib.sha256(orjson.dumps(value)).hexdigest()

        roles = {role: self.pipeline.role_id(role) for role in ("bos", "eos", "pad", "unk")}
        chat = {
            "template": checksum([self._chat.sources, roles, self._chat.printed_date()]),
            "tools": self._tools and checksum(self._tools),
            "add_generation_prompt": self._options.add_generation_prompt,
        }
        newer = {"allow_special": self._allowed, "no_add_special": not self._options.add_special}
        return {"chat": chat | {name: value for name, value in newer.items() if value}}

    def label(self, records: list[bytes]) -> list[Labelled | TokcliError]:
        """Each step is done for the whole block before the next, which keeps its code in the processor's cache."""
        examples = [attempt(parse_example, data, {"tools": self._tools}) for data in records]
        steps = [one if isinstance(one, TokcliError) else attempt(self._prepare, one) for one in examples]
        prepared = [step for step in steps if isinstance(step, Prepared)]
        quick = iter(self._chat.encode_quickly(prepared, self._options))
        return [attempt(self._labelled, step, next(quick)) if isinstance(step, Prepared) else step for step in steps]

    def _prepare(self, example: Example) -> Prepared | Labelled:
        content, options = example.content, self._options
        if isinstance(content, Preference):
            if self._no_pairs:
                raise InputError(f"a preference pair {self._no_pairs}; for one side of it, add --field chosen")
            row, pair_losses = self._chat.pair_row(content, options)
            return Labelled(b"", b"", pair_losses, row)
        if example.has_unread_pair:
            raise InputError(
                f"this record has messages and a preference pair; choose with --field messages or --field {BOTH_SIDES}"
            )
        prepared = self._chat.prepare(content, options)
        if self._needs_answer and not (options.with_labels or options.add_generation_prompt):
            has_answer = content.has_answer if isinstance(content, Conversation) else content.completion.strip()
            if not has_answer:
                raise BadConversationError(SAYS_NOTHING)
        return prepared

    def _labelled(self, prepared: Prepared, tokens: Tokens | None) -> Labelled:
        tokens = tokens or self._chat.encode(prepared, self._options)
        return Labelled(tokens.ids, tokens.labels(), tokens.losses)


def conversation_json(text: bytes) -> bytes:
    """Take what is typed in place of JSON as the user's one message."""
    if text.lstrip().startswith((b"[", b"{")):
        return text
    message = {"role": "user", "content": text.decode(errors="surrogateescape")}
    return json.dumps([message], ensure_ascii=False).encode(errors="surrogateescape")
