"""One call's results, as transformers wants them: lists, arrays, and an encoding for each row.

Where our result differs from that of tokenizers on purpose, as offsets do after merged characters, that example is
encoded again by tokenizers. This happens only if the column is asked for.
"""

from collections import UserList
from collections.abc import Iterable
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import orjson
import tokenizers
import transformers

from tokcli.api.arranged import Arranged
from tokcli.api.integrations.transformers_engine import CallPlan
from tokcli.engine.pipeline.post_processors import Slot
from tokcli.rows.strings import Examples

_COLUMNS = ("ids", "type_ids", "tokens", "word_ids", "offsets", "special_tokens_mask", "attention_mask")


class Batch:
    """The rows of one call, from which transformers' columns and encodings are made."""

    def __init__(self, plan: CallPlan, inputs: list[Any], examples: Examples, arranged: Arranged, dropped: int) -> None:
        self.plan, self._inputs, self._examples, self.arranged = plan, inputs, examples, arranged
        self.dropped = dropped  # This counts the characters that have no token.
        self._lists: dict[str, list[list[Any]]] = {}

    @classmethod
    def encode(cls, plan: CallPlan, inputs: list[Any]) -> "Batch":
        current, settings = plan.current, plan.settings
        examples = Examples.of(inputs, settings.is_split_into_words, is_strict=True)
        encoder = current.engine.encoder(settings.splits_special)
        aligned = encoder.align(examples) if plan.has_offsets else None
        encoded = aligned.encoded if aligned else encoder.encode(examples)
        align = (lambda: aligned) if aligned else partial(encoder.align, examples)
        layout = current.layouts.get(settings.adds_special, bool(examples.sizes))
        cut, padding, overflows = settings.truncation, settings.padding, plan.has_overflow
        arranged = Arranged(encoder.pipeline, encoded.rows, align, examples.sizes, layout, cut, padding, overflows)
        return cls(plan, inputs, examples, arranged, encoded.dropped)

    def as_batch_encoding(self, *, is_single: bool) -> Any:
        plan, kind = self.plan, self.plan.tensor_kind
        counts: dict[str, Any] = {"length": self.arranged.lengths()} if plan.has_lengths else {}
        if plan.has_overflow:
            counts["overflow_to_sample_mapping"] = list(self.examples_of_rows)
        if kind in ("np", "pt") and (length := self.arranged.windows.common_length()):
            data = self._arrays(length)
            for key, values in counts.items():
                data[key] = np.array(values)
            if kind == "pt":
                import torch

                # Unlike `from_numpy`, this heeds the default device.
                data = {key: torch.as_tensor(array) for key, array in data.items()}
            kind = None
        else:
            data = {key: self.new_lists(name) for key, name in zip(plan.keys, plan.columns, strict=True)}
            if plan.has_offsets:
                data["offset_mapping"] = self.new_lists("offsets")
            if is_single and kind is None and not plan.has_overflow:
                data = {key: rows[0] for key, rows in data.items()}
            data |= counts
        # Given the data, the constructor would copy it a key at a time.
        encoding = transformers.BatchEncoding(None, rows := RowEncodings(self), n_sequences=self.text_count(0))
        # The class's own three methods would make a whole encoding for the sake of one column.
        vars(encoding).update(data=data, tokens=rows.tokens, word_ids=rows.word_ids, sequence_ids=rows.sequence_ids)
        return encoding.convert_to_tensors(kind) if kind is not None else encoding

    def new_lists(self, name: str) -> list[list[Any]]:
        lists = self.arranged.new_lists(name)
        for row, original in self._originals(name):
            lists[row] = getattr(original, name)
        return lists

    def lists(self, name: str) -> list[list[Any]]:
        if name not in self._lists:
            self._lists[name] = self.new_lists(name)
        return self._lists[name]

    @cached_property
    def examples_of_rows(self) -> list[int]:
        return [example for example, rows in enumerate(self._rows_by_example) for _ in rows]

    def text_count(self, example: int) -> int:
        return self._examples.sizes[example] if self._examples.sizes else 1

    def has_ranges(self, row: int) -> bool:
        """With no post-processor, tokenizers does not note where a single text lies, and counts padding as text."""
        return self.plan.current.post_processor is not None or self.text_count(self.examples_of_rows[row]) == 2

    def state_of(self, row: int) -> dict[str, Any]:
        """Return a row as tokenizers pickles an `Encoding`."""
        state: dict[str, Any] = {name: self.lists(name)[row] for name in _COLUMNS}
        state["words"] = state.pop("word_ids")
        state["overflowing"], state["sequence_ranges"] = [], {}
        example = self.examples_of_rows[row]
        if self.arranged.truncation and row == self._rows_by_example[example].start:
            whole = self._with_overflow
            state["overflowing"] = list(map(whole.state_of, whole._rows_by_example[example][1:]))
        sequence_ids, padding = self.lists("sequence_ids")[row], self.arranged.padding
        start = state["attention_mask"].count(0) if padding and padding.side == "left" else 0
        for item in self.arranged.layout.items[self.text_count(example) - 1]:
            end = start + (sequence_ids.count(item.sequence) if isinstance(item, Slot) else 1)
            if isinstance(item, Slot) and self.has_ranges(row):
                state["sequence_ranges"][str(item.sequence)] = {"start": start, "end": end}
            start = end
        return state

    @cached_property
    def _rows_by_example(self) -> list[range]:
        return self.arranged.rows_by_example()

    @cached_property
    def _with_overflow(self) -> "Batch":
        return Batch(self.plan, self._inputs, self._examples, self.arranged.with_overflow(), self.dropped)

    def _arrays(self, length: int) -> dict[str, Any]:
        data = dict(zip(self.plan.keys, self.arranged.arrays(self.plan.columns, length), strict=True))
        if self.plan.has_offsets:
            (data["offset_mapping"],) = self.arranged.arrays(["offsets"], length)
            for row, original in self._originals("offsets"):
                data["offset_mapping"][row] = original.offsets
        if self.plan.has_overflow and "token_type_ids" in data:
            for row, original in self._originals("type_ids"):
                data["token_type_ids"][row] = original.type_ids
        return data

    def _originals(self, name: str) -> Iterable[tuple[int, Any]]:
        """Give tokenizers' own encoding of each row in which this column may differ from ours."""
        if name == "offsets":
            examples = self._with_other_offsets()
        elif name == "type_ids" and self.arranged.keeps_overflow:
            examples = self._with_other_types()
        else:
            return ()
        if not examples:
            return ()
        settings, padding = self.plan.settings, self.plan.settings.padding
        if padding and padding.length is None:
            settings = settings._replace(padding=padding._replace(length=self.arranged.windows.longest))
        inputs = [self._inputs[example] for example in examples]
        encodings = self.plan.current.engine.encode_as_original(inputs, self.plan.current.post_processor, settings)
        return [
            found
            for example, encoding in zip(examples, encodings, strict=True)
            for found in zip(self._rows_by_example[example], (encoding, *encoding.overflowing), strict=False)
        ]

    def _with_other_offsets(self) -> list[int]:
        aligned, slipping = self.arranged.aligned, self.plan.current.engine.slipping_characters
        if self.dropped:
            return list(range(len(self._inputs)))
        strings = self._examples.strings
        if b"\0" not in aligned.is_plain and not (slipping and any(map(slipping.search, strings))):
            return []
        counts = self._examples.word_counts or [1] * len(aligned.is_plain)
        is_plain = [
            is_so and not (slipping and any(map(slipping.search, strings[start:end])))
            for is_so, (start, end) in zip(aligned.is_plain, pairwise(accumulate(counts, initial=0)), strict=True)
        ]
        texts = pairwise(accumulate(map(self.text_count, range(len(self._inputs))), initial=0))
        return [example for example, (start, end) in enumerate(texts) if not all(is_plain[start:end])]

    def _with_other_types(self) -> list[int]:
        """An overflowing window has its text's number as its type id, whatever the template says."""
        slots = [item for items in self.arranged.layout.items for item in items if isinstance(item, Slot)]
        if all(slot.type_id == slot.sequence for slot in slots):
            return []
        return [example for example, rows in enumerate(self._rows_by_example) if len(rows) > 1]


class RowEncodings(UserList[Any]):
    """The list of a batch's `tokenizers.Encoding`s, which are made when one is first used."""

    def __init__(self, batch: Any) -> None:
        if type(batch) is Batch:
            self.batch = batch
        else:
            super().__init__(batch)  # UserList makes slices and sums so.

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        encodings = [tokenizers.Encoding() for _ in range(self.batch.arranged.size)]
        for row, encoding in enumerate(encodings):
            encoding.__setstate__(orjson.dumps(self.batch.state_of(row)))
        return encodings

    def tokens(self, batch_index: int = 0) -> Any:
        return self._column("tokens", batch_index)

    def word_ids(self, batch_index: int = 0) -> Any:
        return self._column("word_ids", batch_index)

    def sequence_ids(self, batch_index: int = 0) -> Any:
        return self._column("sequence_ids", batch_index)

    def _column(self, name: str, row: int) -> Any:
        if "data" in vars(self) or (name == "sequence_ids" and not self.batch.has_ranges(row)):
            return getattr(self.data[row], name)  # It may have been changed since it was made.
        return list(self.batch.lists(name)[row])

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)
