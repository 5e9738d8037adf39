"""The tokens that a chat template needs of a vocabulary, when the two are put together."""

import re
from contextlib import suppress
from dataclasses import replace

from tokcli.core.errors import TokenizerError, UsageError, flag, stop
from tokcli.engine.pipeline.definition import LISTED_TOKENS
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.rows.chat.conversation import BadConversationError
from tokcli.rows.chat.encoder import ChatEncoder, unknown_markers
from tokcli.rows.chat.forms import TOOL, made_up_call, made_up_result
from tokcli.rows.chat.habits import QUESTION, Habits
from tokcli.rows.strings import TextEncoder
from tokcli.training.counting import MARKER

# A model's reasoning and calls have to survive decoding with special tokens skipped.
_PLAIN_TAG = re.compile(r"</?(think\w*|tool_\w+|arg_\w+)>")


def _habits(pipeline: Pipeline, template: str) -> Habits | None:
    """Return None for a template that prints no exchange, with tools or without."""
    for tools in (None, [TOOL]):
        variables = {"tools": tools, "documents": None}
        with suppress(BadConversationError, TokenizerError):
            chat = ChatEncoder(TextEncoder(pipeline.as_in_hf), template)
            habits = chat.renderer_for(variables).habits(variables)
            habits.stops()
            return habits
    return None


def missing_markers(pipeline: Pipeline, template: str) -> list[str]:
    """Return the markers around the template's turns, reasoning, calls and results that are not tokens yet."""
    found = [marker.decode() for marker in MARKER.findall(template.encode())]
    if habits := _habits(pipeline, template):
        found += unknown_markers(habits)
        with suppress(BadConversationError):
            text = habits.render(habits.made_up(made_up_call(), made_up_result()), True).partition(QUESTION)[2]
            tags = [tag for tag in habits.vocabulary.markers.findall(text) if tag in template]
            found += [tag for tag in tags if tag.replace("</", "<") in tags]  # `</function>` closes `<function=name>`.
    return [marker for marker in dict.fromkeys(found) if pipeline.token_to_id(marker) is None]


def require_stop_token(pipeline: Pipeline, template: str) -> None:
    habits = _habits(pipeline, template)
    if habits and habits.ending.stop and habits.ending.stop not in habits.vocabulary.added:
        markers = " ".join(flag("--special", marker) for marker in missing_markers(pipeline, template))
        problem = f"the chat template ends answers with {habits.ending.stop}, which would be encoded as ordinary text"
        stop(f"{problem}; add its markers with {markers or flag('--special')}", UsageError)


def with_stops(pipeline: Pipeline, template: str, new_markers: list[str]) -> Pipeline:
    """Have generation stop where the template's answers end, and make the new tags ordinary added tokens."""
    definition, habits = pipeline.definition, _habits(pipeline, template)
    tags, settings = set(filter(_PLAIN_TAG.fullmatch, new_markers)), definition.settings
    added = tuple(
        token._replace(special=False) if token.content in tags else token for token in definition.added_tokens
    )
    if LISTED_TOKENS in settings:
        settings = settings | {LISTED_TOKENS: [token for token in settings[LISTED_TOKENS] if token not in tags]}
    stops = (id_ for id_ in map(pipeline.token_to_id, habits.stops() if habits else ()) if id_ is not None)
    return Pipeline(replace(definition, added_tokens=added, settings=settings, stop_ids=tuple(stops)))
