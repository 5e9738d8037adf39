"""A conversation to text, ids and labels."""

import contextlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from tokcli.chat.answers import AnswerFinder, Span
from tokcli.chat.conversation import BadConversationError, Conversation, is_learned
from tokcli.chat.literal import SpelledTokens, steps_for
from tokcli.chat.template import ChatTemplate, current_time, template_sources
from tokcli.errors import UsageError, quote, warn
from tokcli.kernels.blocks import utf8
from tokcli.kernels.rows import IGNORED
from tokcli.pipeline.encoding import entries
from tokcli.pipeline.pipeline import Pipeline
from tokcli.runtime.encoder import Encoder, warn_of_dropped


@dataclass(frozen=True)
class ChatEncoding:
    """`labels` has each id that the assistant is to learn, and -100 for the others. It is not shifted."""

    text: str
    ids: list[int]
    labels: list[int]

    def __len__(self) -> int:
        return len(self.ids)


class ChatEncoder:
    """Threads can share it, each with an `Encoder` of its own."""

    def __init__(self, pipeline: Pipeline, template: str | None = None) -> None:
        if pipeline.base:
            raise UsageError("a dictionary has no chat template; leave it out")
        if (dialect := pipeline.definition.dialect) and not dialect.finds_special_tokens:
            raise UsageError(
                "SentencePiece finds no special tokens in a template's text; convert it to a directory first"
            )
        self._pipeline = pipeline
        self.sources = template_sources(pipeline, template)
        specials = [pipeline.added[id_].content for id_ in pipeline.special_ids]
        templates = {name: ChatTemplate(source, pipeline) for name, source in self.sources.items()}
        self._templates = {
            name: (chosen, AnswerFinder(chosen.source, specials, chosen.tokens.get("eos_token")))
            for name, chosen in templates.items()
        }
        self._spelled = SpelledTokens(specials)
        self._bytes = _TokenBytes(pipeline)
        self._checked: set[str] = set()

    def printed_date(self) -> str | None:
        """What the output depends on, if a template asks for the time."""
        return f"{current_time():%F}" if any("strftime_now" in text for text in self.sources.values()) else None

    def encode(
        self, conversation: Conversation, encoder: Encoder, *, add_generation_prompt: bool, with_labels: bool = True
    ) -> ChatEncoding:
        """Without labels, and with a generation prompt, there need be nothing to learn from."""
        (template, finder), now = self._template_for(conversation), current_time()

        def render(changed: Conversation, has_prompt: bool = add_generation_prompt) -> str:
            return template.render(changed, now, add_generation_prompt=has_prompt)

        text = render(conversation)
        spans = finder.spans(conversation, text, render, add_generation_prompt) if with_labels else []
        if with_labels and not add_generation_prompt and not (spans and _says_anything(conversation)):
            raise BadConversationError("there is nothing to learn from: the assistant says nothing")
        self._warn_of_left_out(conversation, text, render)
        literals = self._spelled.positions(conversation, text, render)
        ids, ranges = (not literals and self._by_bytes(text, spans, encoder)) or self._by_offsets(text, spans, literals)
        labels = [IGNORED] * len(ids)
        for start, end in ranges:
            labels[start:end] = ids[start:end]
        return ChatEncoding(text, ids, labels)

    def _warn_of_left_out(self, conversation: Conversation, text: str, render: Callable[[Conversation], str]) -> None:
        """Templates pass over what they have no place for. Each such thing is tried once, where it first occurs."""
        for index, message in enumerate(conversation.messages):
            key = "tool_calls" if message.get("tool_calls") else "content"
            what = "tool calls" if key == "tool_calls" else f"messages with the role {quote(message['role'])}"
            if (
                what in self._checked
                or not message.get(key)
                or (key == "content" and message["role"] in ("user", "assistant"))
            ):
                continue
            self._checked.add(what)
            messages = list(conversation.messages)
            messages[index] = {"content": ""} | {name: value for name, value in message.items() if name != key}
            with contextlib.suppress(BadConversationError):
                if render(conversation.with_messages(messages)) == text:
                    warn(f"the chat template leaves out {what}; use a template that has a place for them")

    def _template_for(self, conversation: Conversation) -> tuple[ChatTemplate, AnswerFinder]:
        uses_tools = conversation.variables["tools"] is not None and "tool_use" in self._templates
        return self._templates["tool_use" if uses_tools else "default"]

    def _by_bytes(self, text: str, spans: list[Span], encoder: Encoder) -> tuple[list[int], list[Span]] | None:
        """The quick way, where the tokens spell the text. It gives what `_by_offsets` gives."""
        data = utf8(text)
        ids, _ = encoder.encode_text(data)
        ends = self._bytes.ends(ids, data)
        if ends is None:
            return None
        edges = [0, *(edge for span in spans for edge in span)]
        at = list(accumulate(len(text[left:right].encode()) for left, right in pairwise(edges)))
        return ids, [
            (bisect_right(ends, start), bisect_left(ends, end) + 1)
            for start, end in zip(at[::2], at[1::2], strict=True)
            if start < end
        ]

    def _by_offsets(self, text: str, spans: list[Span], literals: set[int]) -> tuple[list[int], list[Span]]:
        """A token is labelled if any of it is in a span, so one that merges across the start is not lost."""
        found, dropped = entries(self._literal, text, None, steps_for(self._literal, text, literals))
        if dropped:
            warn_of_dropped(dropped)
        starts, ends = ([entry.offsets[side] for entry in found] for side in (0, 1))
        ranges = [(bisect_right(ends, start), bisect_left(starts, end)) for start, end in spans if start < end]
        return [entry.id for entry in found], ranges

    @cached_property
    def _literal(self) -> Pipeline:
        """Its model cannot make a special token out of ordinary text."""
        return Pipeline(self._pipeline.definition, literal_special=True)


class _TokenBytes(dict[int, bytes]):
    """What each id spells in the middle of a text."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __missing__(self, id_: int) -> bytes:
        pipeline = self._pipeline
        if id_ in pipeline.added:
            spelled = pipeline.added[id_].content.encode()
        else:
            spelled = pipeline.decoder.spell(pipeline.tokens[id_], False, False)
        self[id_] = spelled
        return spelled

    def ends(self, ids: list[int], data: bytes) -> list[int] | None:
        """Where each token ends in the data. After an added token, the tokenizer may have put in a space."""
        pieces = list(map(self.__getitem__, ids))
        if b"".join(pieces) != data:
            added = [at for at, id_ in enumerate(ids) if id_ in self._pipeline.added]
            done = 0
            for start, stop in zip((0, *(at + 1 for at in added)), (*(at + 1 for at in added), len(ids)), strict=True):
                run = b"".join(pieces[start:stop])
                if not data.startswith(run, done) and pieces[start].startswith(b" "):
                    pieces[start], run = pieces[start][1:], run[1:]
                if not data.startswith(run, done) or not all(pieces[start:stop]):
                    return None
                done += len(run)
            if done < len(data):
                return None
        return list(accumulate(map(len, pieces)))


def _says_anything(conversation: Conversation) -> bool:
    answers = filter(is_learned, conversation.messages)
    said = (message.get(key) for message in answers for key in ("content", "reasoning_content", "tool_calls"))
    return any(value.strip() if isinstance(value, str) else value for value in said)
