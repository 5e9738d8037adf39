"""The ways in which `encode` gets from files to chunks of output: texts, conversations and pairs."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, NamedTuple

import orjson

from tokcli.corpus.batch import Task
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import read, read_texts
from tokcli.corpus.sources import Source
from tokcli.dataset.chunk import Chunk
from tokcli.dataset.formats import BINARY_FORMATS
from tokcli.dataset.formatters import Writer
from tokcli.errors import TokenizerError
from tokcli.formats.hf.config import read_chat_template
from tokcli.formats.text_files import naming, parse_json, read_utf8
from tokcli.kernels.rows import RowTemplate
from tokcli.models.dropout import Dropout
from tokcli.pipeline.pipeline import Pipeline
from tokcli.tasks.encode import EncodeJob, Resumption, Totals

Chunks = Generator[tuple[Totals, Chunk], None, None]


class Producer(ABC):
    has_two_files = False  # for each pair; the targets are then the second half of the sources

    class Shared(NamedTuple):
        pipeline: Pipeline
        frame: RowTemplate
        writer: Writer
        dropout: Dropout | None
        options: ReadOptions
        texts: list[bytes]  # in place of files
        jobs: int | None

    def __init__(self, shared: Shared) -> None:
        self.pipeline, self.frame, self._writer, self.dropout, self.options, self._texts, self._jobs = shared

    @abstractmethod
    def chunks(
        self, sources: Sequence[Source], resumption: Resumption | None = None, first_number: int = 0
    ) -> Chunks: ...

    def boundary_finder(self) -> FindBoundary:
        """Where a document may be divided between runs that know nothing of each other."""
        return no_boundary

    def count_documents(self, sources: Sequence[Source]) -> tuple[int, int]:
        """How many are read, and how many rows they give."""
        rows = sum(chunk.size * chunk.closes for _, chunk in self.chunks(sources))
        return sum(task().documents.size for task in self._tasks(sources)), rows

    def _tasks(self, sources: Sequence[Source]) -> Iterator[Task]:
        return self._given_texts() if self._texts else read(sources, self.options)

    def settings(self) -> dict[str, Any]:
        """All that the output depends on, besides the tokenizer and the files."""
        reading = {name: value for name, value in asdict(self.options).items() if name != "block_size"}
        return {
            **_side_settings(self.pipeline, self.frame),
            "literal_special": self.pipeline.literal_special,
            "dropout": self.dropout and self.dropout.threshold / (1 << 32),
            "reading": reading,
            "text": _checksum(list(map(bytes.hex, self._texts))) if self._texts else None,
        }

    def _given_texts(self) -> Iterator[Task]:
        return read_texts(self._texts, "--text", self.options.errors)


class TextProducer(Producer):
    def __init__(self, shared: Producer.Shared, *, offsets: bool, keeps_empty: bool) -> None:
        super().__init__(shared)
        self._offsets, self._keeps_empty = offsets, keeps_empty

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"offsets": self._offsets}

    def chunks(self, sources: Sequence[Source], resumption: Resumption | None = None, first_number: int = 0) -> Chunks:
        if self._offsets:
            from tokcli.tasks.offsets import records

            return records(self.pipeline, self._tasks(sources), self.frame, self.dropout, first_number)
        tasks = self._given_texts() if self._texts else self._job.read(sources, self.options)
        return self._job.chunks(tasks, self.options, self._jobs, resumption, first_number)

    def boundary_finder(self) -> FindBoundary:
        return no_boundary if self.dropout or self.frame.max_length else self._job.boundary_finder(self.options)

    def count_documents(self, sources: Sequence[Source]) -> tuple[int, int]:
        batches = (task().documents for task in self._job.read(sources, self.options))
        count = sum(documents.size - documents.continues for documents in batches)
        return count, count

    @cached_property
    def _job(self) -> EncodeJob:
        return EncodeJob(self.pipeline, self.frame, self._writer, self.dropout, keeps_empty=self._keeps_empty)


class ChatProducer(Producer):
    def __init__(
        self,
        shared: Producer.Shared,
        template_path: str | None,
        tools_path: str | None,
        has_prompt: bool,
        format_: str,
    ) -> None:
        from tokcli.tasks.examples import Chats

        super().__init__(shared)
        self._texts = list(map(conversation_json, self._texts))
        self._tools, self._has_prompt = tools_path and _read_tools(tools_path), has_prompt
        self._maker = Chats(
            self.pipeline,
            self.frame,
            template=template_path and read_chat_template(template_path),
            variables={"tools": self._tools},
            add_generation_prompt=has_prompt,
            with_labels=format_ == "jsonl",
            needs_answer=format_ in BINARY_FORMATS,
            skips=self.options.errors == "skip",
        )

    def settings(self) -> dict[str, Any]:
        roles = {role: self.pipeline.role_id(role) for role in ("bos", "eos", "pad", "unk")}
        chat = {
            "template": _checksum([self._maker.chat.sources, roles, self._maker.chat.printed_date()]),
            "tools": self._tools and _checksum(self._tools),
            "add_generation_prompt": self._has_prompt,
        }
        return super().settings() | {"chat": chat}

    def chunks(self, sources: Sequence[Source], resumption: Resumption | None = None, first_number: int = 0) -> Chunks:
        from tokcli.tasks.examples import example_chunks

        return example_chunks(self._maker, self._tasks(sources), self._writer, self._jobs)


class PairProducer(Producer):
    def __init__(
        self,
        shared: Producer.Shared,
        target: Pipeline,
        target_frame: RowTemplate,
        min_length: int,
        *,
        has_two_files: bool,
    ) -> None:
        super().__init__(shared)
        self._target, self._target_frame = target, target_frame
        self._min_length, self.has_two_files = min_length, has_two_files

    def settings(self) -> dict[str, Any]:
        from tokcli.formats.fingerprint import fingerprint

        target = fingerprint(self._target) | _side_settings(self._target, self._target_frame)
        return super().settings() | {"target": target, "min_length": self._min_length, "two_files": self.has_two_files}

    def chunks(self, sources: Sequence[Source], resumption: Resumption | None = None, first_number: int = 0) -> Chunks:
        from tokcli.tasks.examples import Pairs, Texts, example_chunks

        dropout = self.dropout
        source = Texts(self.pipeline, self.frame._replace(max_length=None), dropout)
        target = Texts(self._target, self._target_frame._replace(max_length=None), dropout and dropout.copy(1))
        maker = Pairs(source, target, self._min_length, self.frame.max_length)
        return example_chunks(maker, self._tasks(sources), self._writer, self._jobs, first_number)

    def _tasks(self, sources: Sequence[Source]) -> Iterator[Task]:
        from tokcli.corpus.pairs import read_pairs

        if not self.has_two_files:
            return read(sources, self.options)
        files = zip(sources[: len(sources) // 2], sources[len(sources) // 2 :], strict=True)
        return (task for pair in files for task in read_pairs(*pair, self.options))


def conversation_json(text: bytes) -> bytes:
    """What is typed in place of JSON is the user's one message."""
    if text.lstrip().startswith((b"[", b"{")):
        return text
    import json

    message = {"role": "user", "content": text.decode(errors="surrogateescape")}
    return json.dumps([message], ensure_ascii=False).encode(errors="surrogateescape")


def _side_settings(pipeline: Pipeline, frame: RowTemplate) -> dict[str, Any]:
    segmenter: Any = pipeline.splitter.definition.segmenter
    return {"around": frame._asdict(), "moses": segmenter and asdict(segmenter)}


def _read_tools(path: str) -> list[Any]:
    with naming(path):
        tools = parse_json(read_utf8(path))
        tools = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise TokenizerError("this is not a list of tools; give each tool's JSON schema")
        return tools


def _checksum(value: Any) -> str:
    import hashlib

    return hashlib.sha256(orjson.dumps(value)).hexdigest()
