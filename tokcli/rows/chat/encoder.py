"""A conversation, a completion or a preference pair to text, ids and labels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

from tokcli.core.errors import InputError, TokenizerError, UsageError, allows_lossy, flag, quote, stop, warn
from tokcli.corpus.losses import Loss, Losses
from tokcli.engine.kernels.blocks import pack, unpack
from tokcli.engine.pipeline.pipeline import DOCUMENT_ENDS, Pipeline
from tokcli.rows.chat.conversation import BadConversationError, Completion, Conversation, Preference, is_learned, said
from tokcli.rows.chat.habits import ANSWER, NEXT_QUESTION, QUESTION, Habits, Vocabulary
from tokcli.rows.chat.layouts import Example, Templated, read_example
from tokcli.rows.chat.literal import THINK_TAGS, SpelledTokens
from tokcli.rows.chat.omissions import is_grave
from tokcli.rows.chat.outline import Rendered
from tokcli.rows.chat.renderer import NO_STOP, Renderer, Request
from tokcli.rows.chat.template import ChatTemplate, current_time, template_sources
from tokcli.rows.chat.tokens import TokenFinder, Tokens
from tokcli.rows.strings import TextEncoder

SAYS_NOTHING = "there is nothing to learn from: the assistant says nothing"

_NO_EOS = Loss(
    "no stop token ends {}, so a model would not learn to stop", "plain completion", f"{flag('--eos', True)} adds one"
)
_UNSERVED = Loss("Did not label {} of a pair that the template rewrites later", "earlier answer", is_figure=True)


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
    eos: bool = True  # An answer that nothing else ends gets a stop token, with a label.
    add_special: bool = True  # Plain strings get the tokenizer's own template, such as its BOS.
    turns: str | None = None  # The default is "auto" with labels, and the single rendering without.
    variables: Mapping[str, Any] = {}  # A record's own win over these.

    @property
    def is_open(self) -> bool:
        return self.add_generation_prompt or self.continue_final_message

    @property
    def request(self) -> Request:
        turns = self.turns or ("auto" if self.with_labels else None)
        return Request("all" if turns and self.continue_final_message else turns, self.add_generation_prompt, self.eos)


class Prepared(NamedTuple):
    """The rows of a conversation or a completion, which have their text and are yet to be encoded."""

    rows: list[Rendered]
    is_plain: bool


def markers_in(sources: Sequence[str], pipeline: Pipeline) -> set[str]:
    """Return the added tokens that these templates write. Words and white space that are added tokens are only text."""
    tokens = (token.content for token in pipeline.added.values())
    return {one for one in tokens if re.match(r"[^\w\s].*\w", one) and any(one in source for source in sources)}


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
        self.pipeline, self.sources = pipeline, template_sources(pipeline, template)
        self.templated: Templated = "all" if template else "pairs" if self.sources else "none"
        specials = {pipeline.added[id_].content for id_ in pipeline.special_ids}
        markers = markers_in(list(self.sources.values()), pipeline)
        for token in sorted(set(allow_special) - {"all", *specials, *markers}):
            raise UsageError(
                f"{quote(token)} is not a special token of this tokenizer; check {flag('--allow-special')}"
            )
        allowed = specials | markers if "all" in allow_special else allow_special
        has_tags = any(THINK_TAGS[1] in source for source in self.sources.values())
        self.spelled = SpelledTokens(specials, markers, allowed, has_think_tags=has_tags)
        added = {id_: token.content for id_, token in pipeline.added.items()}
        listed = tuple(added[id_] for id_ in pipeline.definition.stop_ids if id_ in added)
        eos = added.get(-1 if (eos_id := pipeline.role_id("eos")) is None else eos_id)
        vocabulary = Vocabulary.of(self.spelled.tokens, set(added.values()), eos, listed)
        self._renderers = {
            name: Renderer(ChatTemplate(source, pipeline), vocabulary, self.spelled)
            for name, source in self.sources.items()
        }
        self.finder, self._checked = TokenFinder(encoder, self.spelled.tokens), set[Renderer]()

    def printed_date(self) -> str | None:
        """Return what the output depends on, if a template asks for the time."""
        return f"{current_time():%F}" if any("strftime_now" in text for text in self.sources.values()) else None

    def writes_eos(self) -> bool:
        """Tell whether the template ends an answer in the EOS, and goes on after that."""
        variables = {"tools": None, "documents": None}
        try:
            habits = self.renderer_for(variables).habits(variables)
            return (
                not habits.ending.is_supplied
                and habits.ending.stop == habits.vocabulary.eos
                and bool(habits.ending.trailer)
            )
        except (BadConversationError, TokenizerError):
            return False

    def read(self, record: Any, variables: Mapping[str, Any]) -> Example:
        return read_example(record, variables, self.templated)

    def renderer_for(self, variables: Mapping[str, Any]) -> Renderer:
        if variables["tools"] is not None and "tool_use" in self._renderers:
            return self._renderers["tool_use"]
        if "default" not in self._renderers:
            raise TokenizerError(
                f"this tokenizer has no chat template; name an instruction-tuned model, or {flag('--chat-template')}"
            )
        return self._renderers["default"]

    def encodings(self, example: Example, options: ChatOptions, max_length: int | None = None) -> list[ChatEncoding]:
        """Encode one example by itself, and warn at once of what it loses."""
        if isinstance(example.content, Preference):
            raise InputError('this is a preference pair, which has two encodings; give it with only its "chosen"')
        prepared, losses = self.prepare(example.content, options), Losses()
        rows = self.encode([prepared], options)[0] if max_length is None else None
        rows = rows or self.encode_with_offsets(prepared, options)
        for loss, count in rows[-1].losses:
            losses.add(loss, count, None)
        losses.warn()
        return [_cut(tokens, max_length, options) for tokens in rows]

    def prepare(
        self, content: Conversation | Completion, options: ChatOptions, *, may_be_blank: bool = False
    ) -> Prepared:
        teaches = options.request.turns is not None and not options.is_open
        if isinstance(content, Completion):
            text, says_anything = content.prompt + content.completion, bool(content.completion.strip())
            spans = [(len(content.prompt), len(text))] * (options.request.turns is not None)
            rows = [Rendered(text, spans, self.spelled.all_places(text), bool(spans) and not options.is_open)]
        else:
            renderer, says_anything = self.renderer_for(content.variables), _says_anything(content)
            rows = renderer.rows(content, options.request)
            rows = [renderer.continued(content, rows[0])] if options.continue_final_message else rows
            if teaches and says_anything and renderer not in self._checked:
                if options.eos and (problem := stop_problem(renderer.habits(content.variables), self.pipeline)):
                    stop(problem, TokenizerError)
                else:
                    self._checked.add(renderer)
        if teaches and not (rows[-1].spans and (says_anything or may_be_blank)):
            raise BadConversationError(SAYS_NOTHING)
        if teaches and not allows_lossy():
            _refuse_omissions(rows[-1].losses)
        return Prepared(rows, isinstance(content, Completion))

    def encode(self, prepared: Sequence[Prepared], options: ChatOptions) -> list[list[Tokens] | None]:
        """Encode many at once, with no offsets. None is for one that is left to `encode_with_offsets`."""
        found, results = iter(self.finder.by_special_tokens([row for one in prepared for row in one.rows])), []
        for one in prepared:
            rows = [self._finished(tokens, one, options) for _, tokens in zip(one.rows, found, strict=False) if tokens]
            results.append(rows if len(rows) == len(one.rows) else None)
        return results

    def encode_with_offsets(self, prepared: Prepared, options: ChatOptions) -> list[Tokens]:
        return [self._finished(one, prepared, options) for row in prepared.rows for one in self.finder.rows(row)]

    def pair_row(self, pair: Preference, options: ChatOptions) -> tuple[dict[str, Any], list[tuple[Loss, int]]]:
        """Return a pair's columns, and its losses. Each side is a whole sequence, up to its last label.

        TRL's DPOTrainer encodes the texts again, so they leave out what the tokenizer puts in by itself.
        """
        options = options._replace(with_labels=True, turns=options.turns if options.turns != "each" else None)
        if options.add_generation_prompt or pair.chosen == pair.rejected:
            raise BadConversationError(
                SAYS_NOTHING if options.add_generation_prompt else "the pair's sides are the same"
            )
        sides, losses = list[Tokens](), dict[Loss, int]()
        for content in self._with_one_prompt(pair):
            *earlier, last = self.encode_with_offsets(self.prepare(content, options, may_be_blank=True), options)
            if not last.learned:
                raise BadConversationError(SAYS_NOTHING)
            sides.append(last)
            # What the prompt loses is in both sides, and is counted once.
            for loss, count in (*last.losses, (_UNSERVED, sum(len(row.learned) for row in earlier))):
                losses[loss] = max(count, losses.get(loss, 0))
        chosen, before = sides[0], self.pipeline.template.around(True)[0]
        size = min(len(commonprefix([side.ids for side in sides])) // 4, *(side.learned[0][0] for side in sides))
        start = chosen.text_end(len(before)) if chosen.ids.startswith(pack(before)) else 0
        row: dict[str, Any] = {"prompt": chosen.text[start : chosen.text_end(size)]}
        for name, side in zip(pair._fields, sides, strict=True):
            end = side.learned[-1][1]
            row[f"{name}_ids"], row[f"{name}_labels"] = (
                unpack(side.ids)[:end].tolist(),
                unpack(side.labels())[:end].tolist(),
            )
            row[name] = side.text[side.text_end(size) : side.text_end(end)]
        return row, list(losses.items())

    def _with_one_prompt(self, pair: Preference) -> Sequence[Conversation | Completion]:
        """Both sides must follow the same prompt, so the thinking switch is on if either of them thinks."""
        sides = [side for side in pair if isinstance(side, Conversation)]
        if not sides:
            return pair
        habits = self.renderer_for(sides[0].variables).habits(sides[0].variables)
        thinks = any(habits.reasoning_of(one) for side in sides for one in filter(is_learned, side.messages))
        return [habits.switched(side, thinks) for side in sides]

    def _finished(self, tokens: Tokens, prepared: Prepared, options: ChatOptions) -> Tokens:
        if prepared.is_plain:  # The strings may spell the tokenizer's BOS and EOS already.
            before, after = self.pipeline.template.around(options.add_special)
            tokens = tokens if tokens.ids.startswith(pack(before)) else tokens.with_start(before)
            tokens = tokens if tokens.ids.endswith(pack(after)) else tokens.with_ending(after)
        if not prepared.rows[-1].lacks_stop:
            return tokens
        last = unpack(tokens.ids)[-1] if tokens.learned else None
        if last in self.pipeline.special_ids and last != self.pipeline.model.unk_id:
            return tokens
        if options.eos:
            return tokens.with_ending([self.pipeline.required_role("eos", flag("--eos", True))])
        return tokens._replace(losses=[*tokens.losses, (_NO_EOS if prepared.is_plain else NO_STOP, 1)])


def unknown_markers(habits: Habits) -> list[str]:
    """Return the markers that frame this template's turns and reasoning, and are not tokens.

    Tags that spell a call's arguments, or that a system prompt explains, are text in many models, and do not count.
    """
    answer = said("assistant", ANSWER)
    exchange = habits.render(habits.made_up(answer, said("user", NEXT_QUESTION)), True).partition(QUESTION)[2]
    texts = [exchange, habits.ending.stop, *(habits.thought or ())[:2], *habits.stops()]
    found = (marker for text in texts for marker in habits.vocabulary.markers.findall(text))
    return [marker for marker in dict.fromkeys(found) if marker not in habits.vocabulary.added]


def stop_problem(habits: Habits, pipeline: Pipeline) -> str | None:
    """Say why a model that learns the token which ends this template's answers would not stop there."""
    token, vocabulary = habits.ending.stop, habits.vocabulary
    if not token:
        return (
            f"nothing ends an answer under this chat template, and there is no EOS; name one with {flag('--eos-token')}"
        )
    if token not in vocabulary.added:
        return (
            f"the chat template ends answers with {token}, which is not a token of this tokenizer; add the template's "
            f"markers first, by convert with {flag('--special')} for each"
        )
    # With no generation config, only an EOS that is known to end documents shows that this is a base model.
    is_known = vocabulary.listed_stops or pipeline.definition.roles.get("eos") in DOCUMENT_ENDS
    if is_known and not habits.ending.is_supplied and token not in (vocabulary.eos, *vocabulary.listed_stops):
        return (
            f"the chat template ends answers with {token}, but the model stops only at "
            f"{', '.join(vocabulary.listed_stops) or vocabulary.eos}; add it to eos_token_id in "
            f"generation_config.json, or make it the EOS with {flag('--eos-token')}"
        )
    return None


def _refuse_omissions(found: Sequence[tuple[Loss, int]]) -> None:
    for loss, count in found:
        if is_grave(loss):
            (losses := Losses()).add(loss, count, None)
            problem = f"{losses.message(loss)}, or go on with {flag('--allow-lossy', True)}"
            raise BadConversationError(problem, loss.message.format(f"a {loss.noun}"))


def _cut(tokens: Tokens, max_length: int | None, options: ChatOptions) -> ChatEncoding:
    text, ids, labels = tokens.text, unpack(tokens.ids).tolist(), memoryview(tokens.labels()).cast("i").tolist()
    if max_length is None or len(ids) <= max_length:
        return ChatEncoding(text, ids, labels)
    if options.is_open:
        raise InputError(
            f"the prompt has {len(ids):,} tokens, and a cut to {max_length:,} would lose its end; fit_chat leaves out "
            "the oldest turns"
        )
    if tokens.learned and tokens.learned[0][0] >= max_length:
        warn(
            f"there is nothing to learn from in the conversation's first {max_length} tokens; raise "
            f"{flag('--max-length')}"
        )
    return ChatEncoding(text[: tokens.text_end(max_length)], ids[:max_length], labels[:max_length])


def _says_anything(conversation: Conversation) -> bool:
    for message in filter(is_learned, conversation.messages):
        for value in map(message.get, ("content", "reasoning_content", "tool_calls")):
            if value.strip() if isinstance(value, str) else value:
                return True
    return False
