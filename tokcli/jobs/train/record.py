"""Noting the settings and the inputs that make a tokenizer, which its directory then records."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source, relative_paths
from tokcli.dataset.writing.inputs import Inputs
from tokcli.formats.fingerprint import fingerprint
from tokcli.jobs.train.settings import LearningSettings
from tokcli.pipeline.pipeline import Pipeline
from tokcli.storage.checksums import new_hash
from tokcli.storage.urls import is_url


class TrainingRecord:
    """Collects the settings and the inputs' checksums that go into training.json."""

    def __init__(self, settings: LearningSettings, bases: Mapping[str, Pipeline], *, hashes_files: bool) -> None:
        """`bases` are the tokenizers that training starts from, by their flags."""
        self._settings = settings.chosen() | _chosen(
            {"max_words": settings.max_words, "seed": settings.seed or None}, {}
        )
        self._bases, self.hashes_files = bases, hashes_files
        self._inputs: list[tuple[bool, dict[str, Any]]] = []  # each with whether its name is a path
        self.language: int | None = None  # the number of the language that is being counted, for parity
        self._texts: dict[float, Any] = {}  # by weight, the hash of the texts that were given in memory

    @contextmanager
    def reading(
        self, sources: Sequence[Source], options: ReadOptions, portions: Sequence[Mapping[str, Any]]
    ) -> Iterator[Sequence[Source]]:
        """Give sources that are hashed as they are read, and note them at the end."""
        if not self.hashes_files:
            yield sources
            return
        inputs = Inputs(sources, [source.name for source in sources])
        yield inputs.sources
        for source, entry, portion in zip(sources, inputs.entries(), portions, strict=True):
            self.add_file(source, entry, options, portion)

    def add_file(
        self, source: Source, entry: Mapping[str, Any], options: ReadOptions, portion: Mapping[str, Any]
    ) -> None:
        """Note a source with its entry from `Inputs`, and with the weight and the budget that it had."""
        own = source.options or options
        reading = _chosen(own.described(), ReadOptions().described())
        if own.holds_records(source.suffix):  # The recipe's unit says nothing about records.
            reading.pop("unit", None)
        named = {"name": os.path.abspath(source.name) if source.path and not is_url(source.name) else source.name}
        chosen = _chosen({**portion, "language": self.language}, {"weight": 1}) | (
            {"reading": reading} if reading else {}
        )
        self._inputs.append((source.path is not None and not source.is_remote, {**entry, **named, **chosen}))

    def hashed(self, texts: Iterable[bytes], weight: float) -> Iterator[bytes]:
        state = self._texts.setdefault(float(weight), new_hash("xxh3"))
        for text in texts:
            state.update(text)
            state.update(b"\xff")  # No text has this byte.
            yield text

    def frozen(self, vocab_size: int, slice_: str | None = None) -> dict[str, Any]:
        """Return the record as it stands, for `formats.saving` to write."""
        names = iter(relative_paths([entry["name"] for is_path, entry in self._inputs if is_path]))
        inputs = [entry | {"name": next(names)} if is_path else entry for is_path, entry in self._inputs]
        for weight, state in self._texts.items():
            inputs.append({"name": "<texts>", "xxh3_128": state.hexdigest(), "weight": weight})
        bases = {name: fingerprint(base) for name, base in self._bases.items()}
        settings = {"vocab_size": vocab_size, **self._settings, **_chosen({"slice": slice_}, {}), **bases}
        return {"settings": settings, "inputs": inputs}


def _chosen(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (defaults.get(name), [], ())}
