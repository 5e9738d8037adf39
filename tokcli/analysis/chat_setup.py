"""A model's chat set-up: whether its template, its tokens and its stops fit together, and how two of them differ."""

from functools import cached_property
from os.path import commonprefix

from tokcli.core.errors import InputError, TokcliError, logging_warnings
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.spec import Json
from tokcli.engine.text.byte_alphabet import contrasted, readable
from tokcli.rows.chat.conversation import REASONING_KEYS, said
from tokcli.rows.chat.encoder import ChatEncoder, ChatOptions, stop_problem, unknown_markers
from tokcli.rows.chat.forms import TOOL, made_up_call, made_up_result
from tokcli.rows.chat.habits import Habits
from tokcli.rows.chat.parser import Parser
from tokcli.rows.chat.template import template_sources
from tokcli.rows.strings import TextEncoder

_QUESTION, _ANSWER = said("user", "Two and two?"), said("assistant", "Four.")
_THINKING = _ANSWER | dict.fromkeys(REASONING_KEYS, "Add them.")
_SAMPLES: dict[str, Json] = {
    "a plain exchange": {"messages": [_QUESTION, _ANSWER, _QUESTION]},
    "a system message": {"messages": [said("system", "Be brief."), _QUESTION, _ANSWER, _QUESTION]},
    "reasoning": {"messages": [_QUESTION, _THINKING, _QUESTION, _THINKING]},
    "thinking turned off": {"messages": [_QUESTION], "chat_template_kwargs": {"enable_thinking": False}},
    "a tool call": {"messages": [_QUESTION, made_up_call(), made_up_result(), _ANSWER, _QUESTION], "tools": [TOOL]},
}
FIGURES = ("parses", "markers_are_tokens", "writes_eos", "pad_is_not_eos", "one_bos", "keeps_history", "parses_calls")


class ChatSetup:
    """What one tokenizer does with conversations."""

    def __init__(self, pipeline: Pipeline, template: str | None = None) -> None:
        self._pipeline, self._template = pipeline, template

    @cached_property
    def report(self) -> Json:
        """Each figure is true where all is well, and null where there is nothing to judge. `findings` say why not."""
        pipeline, found = self._pipeline, dict[str, str | None]()
        eos, stops = pipeline.role_id("eos"), list[str]()
        try:
            if template_sources(pipeline, self._template):
                found |= {"parses": None, **self._findings(self._habits)}
                stops = list(self._habits.stops())
        except TokcliError as error:
            found["parses"] = str(error)
        # A template may end answers in another token than the EOS, and then that is the one to learn.
        end = pipeline.token_to_id(stops[0]) if stops else eos
        found["pad_is_not_eos"] = None
        if end is not None and end == pipeline.role_id("pad"):
            found["pad_is_not_eos"] = "PAD is EOS, so a trainer that masks the padding never teaches the model to stop"
        figures = {name: found[name] is None if name in found else None for name in FIGURES}
        return figures | {"stops": stops, "findings": {name: readable(why) for name, why in found.items() if why}}

    @cached_property
    def samples(self) -> dict[str, tuple[str, list[int]]]:
        """These are the text and the ids of each sample conversation that the template takes."""
        found = {}
        for name, record in _SAMPLES.items():
            options = ChatOptions(record["messages"][-1] is _QUESTION, with_labels=False)
            try:
                with logging_warnings(is_shown=False):
                    [row] = self._chat.encodings(self._chat.read(record, {}), options)
            except TokcliError:
                continue
            found[name] = row.text, row.ids
        return found

    def differences(self, new: "ChatSetup") -> tuple[str | None, str | None]:
        """Name a way in which the new set-up would break this one's model, and else any way in which it differs."""
        old_stop, new_stop = (one.report["stops"][:1] for one in (self, new))
        if old_stop and new.report["parses"] and old_stop != new_stop:
            return f"answers no longer end in {readable(old_stop[0])}", None
        for name in ("parses", "markers_are_tokens", "writes_eos", "pad_is_not_eos"):
            if self.report[name] and not new.report[name]:
                return new.report["findings"].get(name, "it has no chat template"), None
        if lost := sorted(self._markers("a plain exchange") - new._markers("a plain exchange")):
            return f"its template no longer writes {readable(lost[0])}", None
        listed, new_listed = (one._pipeline.definition.stop_ids for one in (self, new))
        if (
            old_stop
            and new_listed
            and (id_ := self._pipeline.token_to_id(old_stop[0])) in listed
            and id_ not in new_listed
        ):
            return f"its generation config no longer stops at {readable(old_stop[0])}", None
        prompts = [
            one.samples.get("a plain exchange", ("", []))[0].rpartition(_QUESTION["content"])[2] for one in (self, new)
        ]
        if prompts[0] and not prompts[1].startswith(prompts[0].partition("<think>")[0].rstrip()):
            return "its generation prompt is '{1}', not '{0}'".format(*map(readable, prompts)), None
        changed = [name for name in _SAMPLES if self.samples.get(name) != new.samples.get(name)]
        if changed:
            texts = contrasted(*(_ending(self, new, changed[0], one) for one in (self, new)))
            return None, f"{changed[0]} is rendered as '{texts[1]}', not '{texts[0]}'"
        old_stops, new_stops = (
            sorted({*one.report["stops"], *map(str, one._pipeline.definition.stop_ids)}) for one in (self, new)
        )
        return None, None if old_stops == new_stops else "generation stops at other tokens"

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(TextEncoder(self._pipeline), self._template)

    @cached_property
    def _habits(self) -> Habits:
        """Some templates fail without tools."""
        variables = {"tools": None if "a plain exchange" in self.samples else [TOOL], "documents": None}
        return self._chat.renderer_for(variables).habits(variables)

    def _markers(self, sample: str) -> set[str]:
        added = self._pipeline.added
        return {added[id_].content for id_ in self.samples.get(sample, ("", []))[1] if id_ in added}

    def _findings(self, habits: Habits) -> dict[str, str | None]:
        pipeline, stop, vocabulary = self._pipeline, habits.ending.stop, habits.vocabulary
        found: dict[str, str | None] = dict.fromkeys(("markers_are_tokens", "writes_eos", "one_bos", "keeps_history"))
        if missing := unknown_markers(habits):
            found["markers_are_tokens"] = (
                f"the template writes {', '.join(missing[:4])}, which the vocabulary spells in pieces"
            )
        if stop not in (vocabulary.eos, *vocabulary.listed_stops):
            problem = stop_problem(habits, pipeline)
            found["writes_eos"] = (
                problem or f"answers end in {stop}, which is neither the EOS nor in a generation config"
            )
        before, (_, ids) = pipeline.template.around(True)[0], next(iter(self.samples.values()), ("", []))
        if before and ids[: len(before)] == before:
            found["one_bos"] = (
                "the template and the tokenizer both add a BOS, so its text needs add_special_tokens=False"
            )
        try:
            if not habits.keeps_history:
                found["keeps_history"] = (
                    "the template rewrites earlier answers, so a conversation may give several rows"
                )
        except InputError as error:
            found["keeps_history"] = str(error)
        if habits.forms.prints_calls:
            problem = Parser(habits).problem
            found["parses_calls"] = problem and f"its calls cannot be parsed: {problem}"
        return found


def _ending(old: ChatSetup, new: ChatSetup, sample: str, shown: ChatSetup) -> str:
    """Return one's text of a sample, from just before where the two differ."""
    start = len(commonprefix([one.samples.get(sample, ("", []))[0] for one in (old, new)]))
    return shown.samples.get(sample, ("", []))[0][max(start - 12, 0) : start + 24]
