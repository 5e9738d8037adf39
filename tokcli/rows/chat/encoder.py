"""A conversation, a completion or a preference pair to text, ids and labels.

A token is labelled if any of it is in an answer, so one that merges across the start is not lost. Offsets define that.
Most texts need none, since each answer starts and ends within a few tokens of a special token.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from tokcli.core.errors import InputError, TokenizerError, UsageError, flag, quote, warn
from tokcli.corpus.losses import DROPPED, Loss, Losses
from tokcli.engine.encoder import UnencodableError
from tokcli.engine.kernels.blocks import join_texts, pack, unpack
from tokcli.engine.kernels.rows import IGNORED
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.rows.chat.answers import Rendered, Span
from tokcli.rows.chat.conversation import BadConversationError, Completion, Conversation, Preference, is_learned
from tokcli.rows.chat.layouts import Example
from tokcli.rows.chat.literal import SpelledTokens
from tokcli.rows.chat.renderer import Renderer
from tokcli.rows.chat.template import ChatTemplate, current_time, template_sources
from tokcli.rows.strings import TextEncoder

_NO_LABEL = pack([IGNORED % (1 << 32)])
_LONGEST_HEADER = 64  # characters between a special token and an answer's edge

SAYS_NOTHING = "there is nothing to learn from: the assistant says nothing"

_NO_STOP = Loss(
    "the chat template leaves out a stop token after the last answer of {}",
    "conversation",
    f"{flag('--eos', True)} adds one",
)
_NO_EOS = Loss(
    "no stop token ends {}, so a model would not learn to stop", "plain completion", f"{flag('--eos', True)} adds one"
)


class Tokens(NamedTuple):
    """A rendered conversation's ids, with the ranges of them that are to be learned."""

    text: str
    ids: bytes
    offsets: bytes  # These are a start and an end for each token, if they were asked for.
    learned: list[Span]  # These are ranges of tokens.
    losses: Sequence[tuple[Loss, int]]

    def labels(self) -> bytes:
        pieces, done = list[bytes](), 0
        for start, end in self.learned:
            pieces += _NO_LABEL * (start - done), self.ids[4 * max(start, done) : 4 * end]
            done = max(start, end)
        return b"".join(pieces) + _NO_LABEL * (len(self.ids) // 4 - done)

    def text_end(self, count: int) -> int:
        """Return where the text of the first `count` tokens ends."""
        return unpack(self.offsets)[2 * count - 1] if count else 0

    def with_start(self, ids: list[int]) -> "Tokens":
        learned = [(start + len(ids), end + len(ids)) for start, end in self.learned]
        return Tokens(self.text, pack(ids) + self.ids, bytes(8 * len(ids)) + self.offsets, learned, self.losses)

    def with_ending(self, ids: list[int]) -> "Tokens":
        """Add ids that end the last answer, and are learned with it."""
        longer, offsets = self.ids + pack(ids), self.offsets + pack([len(self.text)] * 2 * len(ids))
        learned = [*self.learned[:-1], *((start, len(longer) // 4) for start, _ in self.learned[-1:])]
        return Tokens(self.text, longer, offsets, learned, self.losses)


class TokenFinder:
    """Threads can share it."""

    def __init__(self, encoder: TextEncoder) -> None:
        self._encoder, self._pipeline = encoder, encoder.pipeline
        self._is_special = np.zeros(self._pipeline.vocab_size, np.bool_)
        self._is_special[list(self._pipeline.special_ids)] = True
        self._texts = _TokenTexts(self._pipeline)

    def by_offsets(self, rendered: Rendered) -> Tokens:
        aligners = self._literal_encoder.untrimmed_aligners
        aligner = aligners.take()
        aligned = aligner.align(join_texts([rendered.text]), 0, rendered.special_places)
        aligners.give_back(aligner)
        offsets = unpack(aligned.offsets)
        starts, ends = offsets[::2], offsets[1::2]
        learned = [
            (bisect_right(ends, start), bisect_left(starts, end)) for start, end in rendered.spans if start < end
        ]
        losses = [*rendered.losses, (DROPPED, aligned.encoded.dropped)] if aligned.encoded.dropped else rendered.losses
        return Tokens(rendered.text, aligned.encoded.rows.ids, aligned.offsets, learned, losses)

    def by_special_tokens(self, texts: Sequence[Rendered]) -> list[Tokens | None]:
        """Give what `by_offsets` gives, less the offsets, or None for a text that needs them."""
        encoder = self._encoder.encoders.take()
        try:
            encoded = encoder.encode(join_texts([rendered.text for rendered in texts]))
        except UnencodableError:
            return [None] * len(texts)
        self._encoder.encoders.give_back(encoder)
        if encoded.dropped:
            return [None] * len(texts)
        data, ids = encoded.rows.ids, unpack(encoded.rows.ids)
        specials: list[int] = self._is_special[np.frombuffer(data, np.uint32)].nonzero()[0].tolist()
        found, start, first = list[Tokens | None](), 0, 0
        for rendered, end in zip(texts, unpack(encoded.rows.ends), strict=True):
            last = bisect_left(specials, end, first)
            learned = self._learned(rendered, ids[start:end], [at - start for at in specials[first:last]])
            found.append(
                None
                if learned is None
                else Tokens(rendered.text, data[4 * start : 4 * end], b"", learned, rendered.losses)
            )
            start, first = end, last
        return found

    @cached_property
    def _literal_encoder(self) -> TextEncoder:
        """Its pipeline makes a special token only where it is told to."""
        return TextEncoder(Pipeline(self._pipeline.definition, literal_special=True))

    def _learned(self, rendered: Rendered, ids: Sequence[int], specials: list[int]) -> list[Span] | None:
        """`specials` are the indexes of the special tokens, which have to be those that the text is meant to have."""
        text, places, spelled = rendered.text, rendered.special_places, self._texts
        if len(specials) != len(places):
            return None
        edges = []
        for span in rendered.spans:
            for is_end, edge in enumerate(span if span[0] < span[1] else ()):
                nearest = bisect_left(places, edge) - 1
                if is_end and edge == len(text) and not text[-1].isspace():
                    edges.append(len(ids))
                    continue
                if nearest < 0 or edge - places[nearest] > _LONGEST_HEADER:
                    return None
                index, at = specials[nearest], places[nearest]
                while at < edge:
                    if index == len(ids) or not text.startswith(piece := spelled[ids[index]], at):
                        return None
                    index, at = index + 1, at + len(piece)
                edges.append(index - (at > edge and not is_end))
        return list(zip(edges[::2], edges[1::2], strict=True))


class _TokenTexts(dict[int, str]):
    """What each id spells in the middle of a text. One that cannot be followed so gets what no text starts with."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __missing__(self, id_: int) -> str:
        pipeline = self._pipeline
        if added := pipeline.added.get(id_):
            text = "" if added.lstrip or added.rstrip else added.content
        else:
            text = pipeline.decoder.spell(pipeline.tokens[id_], False, False).decode(errors="surrogateescape")
        self[id_] = text or "\udc80"
        return self[id_]


@dataclass(frozen=True)
class ChatEncoding:
    """An encoded conversation. `labels` has each id to be learned and -100 elsewhere, and is not shifted."""

    text: str
    ids: list[int]
    labels: list[int]

    def __len__(self) -> int:
        return len(self.ids)


class ChatOptions(NamedTuple):
    """Without labels, with a generation prompt or with a message to continue, there need be nothing to learn from."""

    add_generation_prompt: bool = False
    with_labels: bool = True
    continue_final_message: bool = False
    eos: bool = False  # An answer that nothing else ends gets an EOS, with a label.
    add_special: bool = True  # Plain strings get the tokenizer's own template, such as its BOS.


class Prepared(NamedTuple):
    """A conversation or a completion that has its text, and is yet to be encoded."""

    rendered: Rendered
    is_plain: bool


class ChatEncoder:
    """Threads can share it."""

    def __init__(self, encoder: TextEncoder, template: str | None = None, allow_special: Sequence[str] = ()) -> None:
        pipeline = encoder.pipeline
        if pipeline.base:
            raise UsageError("a dictionary has no chat template; leave it out")
        if (dialect := pipeline.definition.dialect) and not dialect.finds_special_tokens:
            raise UsageError(
                "SentencePiece finds no special tokens in a template's text; convert it to a directory first"
            )
        self._pipeline, self.sources = pipeline, template_sources(pipeline, template)
        specials = [pipeline.added[id_].content for id_ in pipeline.special_ids]
        for token in sorted(set(allow_special) - {"all", *specials}):
            raise UsageError(
                f"{quote(token)} is not a special token of this tokenizer; check {flag('--allow-special')}"
            )
        self._spelled = SpelledTokens(specials, specials if "all" in allow_special else allow_special)
        self._renderers = {
            name: Renderer(ChatTemplate(source, pipeline), specials, self._spelled)
            for name, source in self.sources.items()
        }
        self._finder = TokenFinder(encoder)

    def printed_date(self) -> str | None:
        """Return what the output depends on, if a template asks for the time."""
        return f"{current_time():%F}" if any("strftime_now" in text for text in self.sources.values()) else None

    def encoding(self, example: Example, options: ChatOptions, max_length: int | None = None) -> ChatEncoding:
        """Encode one example by itself, and warn at once of what it loses."""
        if isinstance(example.content, Preference):
            raise InputError('this is a preference pair, which has two encodings; give it with only its "chosen"')
        prepared, losses = self.prepare(example.content, options), Losses()
        tokens = (max_length is None and self.encode_quickly([prepared], options)[0]) or self.encode(prepared, options)
        for loss, count in tokens.losses:
            losses.add(loss, count, None)
        losses.warn()
        text, ids, labels = tokens.text, unpack(tokens.ids).tolist(), memoryview(tokens.labels()).cast("i").tolist()
        if max_length is None or len(ids) <= max_length:
            return ChatEncoding(text, ids, labels)
        if tokens.learned and tokens.learned[0][0] >= max_length:
            warn(
                f"there is nothing to learn from in the conversation's first {max_length} tokens; raise "
                f"{flag('--max-length')}"
            )
        return ChatEncoding(text[: tokens.text_end(max_length)], ids[:max_length], labels[:max_length])

    def prepare(self, content: Conversation | Completion, options: ChatOptions) -> Prepared:
        is_open = options.add_generation_prompt or options.continue_final_message
        if isinstance(content, Completion):
            text, says_anything = content.prompt + content.completion, bool(content.completion.strip())
            spans = [(len(content.prompt), len(text))] * options.with_labels
            rendered = Rendered(text, spans, self._spelled.all_places(text), bool(spans) and not is_open, ())
        else:
            renderer, says_anything = self._renderer_for(content), _says_anything(content)
            rendered = renderer.render(
                content, has_prompt=options.add_generation_prompt, with_labels=options.with_labels
            )
            rendered = renderer.continued(content, rendered) if options.continue_final_message else rendered
        if options.with_labels and not is_open and not (rendered.spans and says_anything):
            raise BadConversationError(SAYS_NOTHING)
        return Prepared(rendered, isinstance(content, Completion))

    def encode_quickly(self, prepared: Sequence[Prepared], options: ChatOptions) -> list[Tokens | None]:
        """Encode many at once, with no offsets. None is for one that is left to `encode`."""
        found = self._finder.by_special_tokens([one.rendered for one in prepared])
        return [tokens and self._finished(tokens, one, options) for tokens, one in zip(found, prepared, strict=True)]

    def encode(self, prepared: Prepared, options: ChatOptions) -> Tokens:
        return self._finished(self._finder.by_offsets(prepared.rendered), prepared, options)

    def pair_row(self, pair: Preference, options: ChatOptions) -> tuple[dict[str, Any], list[tuple[Loss, int]]]:
        """Return a pair's columns, and its losses. A side runs from the end of the prompt to its last label.

        TRL's DPOTrainer encodes the texts again, so they leave out what the tokenizer puts in by itself.
        """
        options = options._replace(with_labels=True)
        chosen, rejected = (self.encode(self.prepare(side, options), options) for side in pair)
        if options.add_generation_prompt or not (chosen.learned and rejected.learned):
            raise BadConversationError(SAYS_NOTHING)
        shared = len(commonprefix((chosen.ids, rejected.ids))) // 4
        size = min(shared, chosen.learned[0][0], rejected.learned[0][0])
        before = self._pipeline.template.around(True)[0]
        start = chosen.text_end(len(before)) if chosen.ids.startswith(pack(before)) else 0
        row: dict[str, Any] = {"prompt_ids": unpack(chosen.ids)[:size].tolist()}
        texts = {"prompt": chosen.text[start : chosen.text_end(size)]}
        for name, side in (("chosen", chosen), ("rejected", rejected)):
            end = side.learned[-1][1]
            row[f"{name}_ids"] = unpack(side.ids)[size:end].tolist()
            texts[name] = side.text[side.text_end(size) : side.text_end(end)]
        losses = dict(chosen.losses)  # What the prompt loses is in both sides, and is counted once.
        return row | texts, list((losses | {loss: max(n, losses.get(loss, 0)) for loss, n in rejected.losses}).items())

    def _renderer_for(self, conversation: Conversation) -> Renderer:
        if conversation.variables["tools"] is not None and "tool_use" in self._renderers:
            return self._renderers["tool_use"]
        if "default" not in self._renderers:
            raise TokenizerError(
                f"this tokenizer has no chat template; name an instruction-tuned model, or {flag('--chat-template')}"
            )
        return self._renderers["default"]

    def _finished(self, tokens: Tokens, prepared: Prepared, options: ChatOptions) -> Tokens:
        if prepared.is_plain:  # The strings may spell the tokenizer's BOS and EOS already.
            before, after = self._pipeline.template.around(options.add_special)
            tokens = tokens if tokens.ids.startswith(pack(before)) else tokens.with_start(before)
            tokens = tokens if tokens.ids.endswith(pack(after)) else tokens.with_ending(after)
        if not (prepared.rendered.lacks_stop and tokens.learned):
            return tokens
        if (last := unpack(tokens.ids)[-1]) in self._pipeline.special_ids and last != self._pipeline.model.unk_id:
            return tokens
        if options.eos:
            return tokens.with_ending([self._pipeline.required_role("eos", flag("--eos", True))])
        return tokens._replace(losses=[*tokens.losses, (_NO_EOS if prepared.is_plain else _NO_STOP, 1)])


def _says_anything(conversation: Conversation) -> bool:
    for message in filter(is_learned, conversation.messages):
        for value in map(message.get, ("content", "reasoning_content", "tool_calls")):
            if value.strip() if isinstance(value, str) else value:
                return True
    return False
