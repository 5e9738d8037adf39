"""The task that encodes conversations, with labels on what the assistant says."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import orjson

from tokcli.core.errors import InputError, TokcliError, flag
from tokcli.corpus.blocks import ParsedBlock, Totals
from tokcli.corpus.losses import Location, Loss
from tokcli.corpus.options import BOTH_SIDES
from tokcli.engine.kernels.blocks import pack
from tokcli.engine.kernels.rows import Column, Kind, Rows
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.rows.chat.conversation import BadConversationError, Preference
from tokcli.rows.chat.encoder import ChatEncoder, ChatOptions, Prepared
from tokcli.rows.chat.layouts import Example, parse_example, plain
from tokcli.rows.chat.tokens import Tokens
from tokcli.rows.fit import NO_LABEL, UNFIT_PAIRS, Rule, fit
from tokcli.rows.stages import Shape
from tokcli.rows.strings import TextEncoder
from tokcli.rows.table import IDS, LABELS, PREFERENCE, PREFERENCE_IDS, PREFERENCE_LABELS, Table
from tokcli.rows.tasks import ColumnTask, mixed_layouts

_UNLABELLED_PIECES = Loss(
    "splitting left nothing to learn from in {}", "row", f"{flag('--overflow', 'drop')} leaves such conversations out"
)


# These have no message, and are figures of the summary.
LABELLED, CHAT_ROWS = Loss("", "labelled token"), Loss("", "row of a conversation")


class Labelled(NamedTuple):
    """The ids and labels of one row of a conversation, before it is cut or padded."""

    ids: bytes
    labels: bytes
    losses: Sequence[tuple[Loss, int]] = ()
    pair: dict[str, Any] | None = None  # A preference pair has its columns here, and no ids or labels.


Result = TypeVar("Result")


def attempt(step: Callable[..., Result], *arguments: Any) -> Result | TokcliError:
    try:
        return step(*arguments)
    except TokcliError as error:
        return error


class ConversationTask(ColumnTask):
    """The base of the tasks whose rows have labels. A subclass says how a record is labelled."""

    holds_gil = True
    threads_that_gain = 2  # One encodes while the other renders. Two processes gain no more, in three times the memory.

    def __init__(self, pipeline: Pipeline, rule: Rule, *, skips: bool, with_labels: bool = True) -> None:
        super().__init__(pipeline, rule)
        self._skips, self._names = skips, (IDS, LABELS) if with_labels else (IDS,)

    @cached_property
    def shape(self) -> Shape:
        columns = self.rule.schema(dict.fromkeys(self._names, Kind.INTEGERS))
        return super().shape._replace(columns=columns, keeps_documents=False, has_text=True, may_cut=False)

    @abstractmethod
    def label(self, records: list[bytes]) -> Sequence[list[Labelled] | TokcliError]:
        """Give each record's rows, or the error that it met."""

    def new_encoder(self) -> Callable[[ParsedBlock], Table]:
        return self._encode

    def _encode(self, block: ParsedBlock) -> Table:
        examples, kept, losses = list[Labelled](), list[int](), (own := Totals()).losses
        may_cut = self.template.max_length and self.rule.lengths.overflow == "cut"
        for index, result in enumerate(self.label(list(block.documents.texts()))):
            rows = attempt(self._checked, result) if may_cut and isinstance(result, list) else result
            if isinstance(rows, BadConversationError):
                if not self._skips:
                    remedy = "" if "; " in str(rows) else "; mend it"
                    raise InputError(f"{block.locate(index)}: {rows}{remedy}, or use {flag('--errors', 'skip')}")
                losses.add(Loss("skipped {}", "unusable conversation", rows.cause), 1, block.locate(index))
                continue
            if isinstance(rows, TokcliError):
                raise type(rows)(f"{block.locate(index)}: {rows}")
            if examples and bool(rows[0].pair) != bool(examples[0].pair):
                raise mixed_layouts(block.locate(index))
            for loss, count in rows[-1].losses:
                losses.add(loss, count, block.locate(index))
            examples += rows
            kept += [index] * len(rows)
        arrange = self._pairs if examples and examples[0].pair else self._conversations
        table = arrange(examples, own, lambda at: block.locate(kept[at]))
        kept = kept if table.documents is None else [kept[at] for at in table.documents]
        totals = Totals.of(block, table.ends, kept)
        totals.losses.update(losses)
        totals.losses.add(CHAT_ROWS, table.size, None)
        totals.losses.add(LABELLED, labelled_tokens(table), None)
        return table._replace(totals=totals, documents=kept, start=block.locate(kept[0]) if kept else None)

    def _checked(self, rows: list[Labelled]) -> list[Labelled]:
        template = self.template
        for example in rows:
            if len(example.ids) // 4 + len(template.head) + len(template.tail) > (template.max_length or 0):
                row = self._conversations([example], Totals(), lambda at: Location("", at)).rows(LABELS)
                if _teaches(example.labels) and row.ends and not _teaches(row.ids):
                    problem = f"there is nothing to learn from in its first {template.max_length} tokens"
                    raise BadConversationError(f"{problem}, so {flag('--overflow', 'drop')} suits it better", problem)
        return rows

    def _conversations(self, examples: list[Labelled], totals: Totals, locate: Callable[[int], Location]) -> Table:
        """An answer that has lost its end gets no label on its EOS, so that it does not teach the model to stop."""
        rows = Rows(*Column.of(Kind.INTEGERS, [example.ids for example in examples])[1:])
        table = Table.of(rows, totals)
        if LABELS in self._names:
            table.columns[LABELS] = Column(Kind.INTEGERS, b"".join(example.labels for example in examples), rows.ends)
        table = fit(table, self.rule, locate)
        if LABELS in self._names and len(set(table.documents or ())) < len(table.documents or ()):
            for document, labels in zip(table.documents or (), table.columns[LABELS].cells(), strict=True):
                totals.losses.add(_UNLABELLED_PIECES, int(not _teaches(labels)), locate(document))
        return table

    def _pairs(self, examples: list[Labelled], totals: Totals, locate: Callable[[int], Location]) -> Table:
        """A pair is left out, never cut, since what is left of its two sides may no longer be in that order."""
        pairs, kept, sizes = [example.pair or {} for example in examples], [], []
        for at, pair in enumerate(pairs):
            sides = [len(pair[name]) for name in PREFERENCE_IDS]
            if self.rule.lengths.min_length <= min(sides) and max(sides) <= (self.template.max_length or max(sides)):
                kept.append(at)
                sizes.append(sum(sides))
            else:
                totals.losses.add(UNFIT_PAIRS, 1, locate(at))
        columns = {name: Column.of_values(kind, [pairs[at][name] for at in kept]) for name, kind in PREFERENCE.items()}
        return Table(columns, pack(accumulate(sizes)), totals, kept, is_preference=True)


def labelled_tokens(table: Table) -> int:
    names = PREFERENCE_LABELS if table.is_preference else (LABELS,)
    return sum(int(np.count_nonzero(np.frombuffer(table.rows(name).ids, np.uint32) != NO_LABEL)) for name in names)


def _teaches(labels: bytes) -> bool:
    return labels != pack([NO_LABEL]) * (len(labels) // 4)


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
        no_pairs: str | None = None,
    ) -> None:
        """`no_pairs` is the reason why a preference pair cannot be taken, if there is one."""
        self._chat = ChatEncoder(TextEncoder(pipeline), chat_template, allow_special)
        # A rule's EOS would follow the stop token that the answer has already.
        if rule.template.eos is not None and (options.request.turns not in (None, "all") or self._chat.writes_eos()):
            rule = rule._replace(template=rule.template._replace(eos=None))
        super().__init__(pipeline, rule, skips=skips, with_labels=options.with_labels)
        self._allowed, self._variables = sorted(set(allow_special)), plain(options.variables)
        self._options, self._tools, self._no_pairs = options, plain(tools), no_pairs

    def described_kind(self) -> dict[str, Any]:
        def checksum(value: Any) -> str:
            return hashlib.sha256(orjson.dumps(value)).hexdigest()

        roles = {role: self.pipeline.role_id(role) for role in ("bos", "eos", "pad", "unk")}
        stops = [self.pipeline.definition.stop_ids] * bool(
            self.pipeline.definition.stop_ids and self._options.turns != "all"
        )
        chat = {
            "template": checksum([self._chat.sources, roles, self._chat.printed_date(), *stops]),
            "tools": self._tools and checksum(self._tools),
            "add_generation_prompt": self._options.add_generation_prompt,
        }
        newer: dict[str, Any] = {"allow_special": self._allowed, "no_add_special": not self._options.add_special}
        newer |= {"turns": self._options.turns, "variables": self._variables and checksum(self._variables)}
        return {"chat": chat | {name: value for name, value in newer.items() if value}}

    def label(self, records: list[bytes]) -> list[list[Labelled] | TokcliError]:
        """Each step is done for the whole block before the next, which keeps its code in the processor's cache."""
        defaults = {"tools": self._tools, **self._variables}
        examples = [attempt(parse_example, data, defaults, self._chat.templated) for data in records]
        steps = [one if isinstance(one, TokcliError) else attempt(self._prepare, one) for one in examples]
        prepared = [step for step in steps if isinstance(step, Prepared)]
        quick = iter(self._chat.encode(prepared, self._options))
        return [attempt(self._labelled, step, next(quick)) if isinstance(step, Prepared) else step for step in steps]

    def _prepare(self, example: Example) -> Prepared | list[Labelled]:
        content, options = example.content, self._options
        if isinstance(content, Preference):
            if self._no_pairs:
                raise InputError(
                    f"a preference pair {self._no_pairs}; for one side of it, add {flag('--field')} chosen"
                )
            row, pair_losses = self._chat.pair_row(content, options)
            return [Labelled(b"", b"", pair_losses, row)]
        if example.has_unread_pair:
            raise InputError(
                f"this record has messages and a preference pair; choose with {flag('--field')} messages or "
                f"{flag('--field', BOTH_SIDES)}"
            )
        return self._chat.prepare(content, options)

    def _labelled(self, prepared: Prepared, rows: list[Tokens] | None) -> list[Labelled]:
        rows = rows or self._chat.encode_with_offsets(prepared, self._options)
        return [Labelled(tokens.ids, tokens.labels(), tokens.losses) for tokens in rows]


def conversation_json(text: bytes) -> bytes:
    """Take what is typed in place of JSON as the user's one message."""
    if text.lstrip().startswith((b"[", b"{")):
        return text
    message = {"role": "user", "content": text.decode(errors="surrogateescape")}
    return json.dumps([message], ensure_ascii=False).encode(errors="surrogateescape")
