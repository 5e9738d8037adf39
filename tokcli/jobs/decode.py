"""Decoding files of ids."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tokcli.corpus.framing import Block
from tokcli.corpus.options import BLOCK_SIZE
from tokcli.corpus.sources import total_size
from tokcli.dataset.formats import BINARY_FORMATS, width_for
from tokcli.dataset.reading.blocks import BinaryBlock, binary_blocks, detected, text_blocks
from tokcli.dataset.reading.files import IdFile
from tokcli.dataset.reading.parsers import BadLineError, NotAnIdError, new_parser, read_integers
from tokcli.errors import InputError, warn
from tokcli.execution.threads import SlowBackendWarning, ordered_map, thread_count
from tokcli.kernels.backend import is_native
from tokcli.kernels.blocks import unpack
from tokcli.kernels.id_formatter import UnknownIdError
from tokcli.kernels.rows import Rows, drop_ids
from tokcli.pipeline.pipeline import Pipeline
from tokcli.progress import Progress, no_progress
from tokcli.runtime.decoder import RowDecoder, unknown_id_message
from tokcli.storage.output import Write


@dataclass(frozen=True)
class DecodeOptions:
    width: int | None  # of bin files; None leaves it to the manifest, or else to the vocabulary
    ends_lines: bool
    skip_special: bool
    block_size: int = BLOCK_SIZE
    cleanup: bool = False


class DecodeTotals(NamedTuple):
    tokens: int
    text_bytes: int


class _Output(NamedTuple):
    block: Block
    tokens: int
    text: bytes | None  # None for a part of a row whose text depends on the other parts
    ids: bytes
    closing: bytes


class DecodeJob:
    def __init__(self, pipeline: Pipeline, options: DecodeOptions) -> None:
        self._pipeline = pipeline
        self._options = options
        self._decoder = RowDecoder(pipeline)

    def run(
        self,
        files: Sequence[IdFile],
        write: Write,
        *,
        jobs: int | None = None,
        progress: Progress = no_progress,
    ) -> DecodeTotals:
        self._check_tokenizer(files)
        tasks = (task for file in files for task in self._tasks(file))
        cleaner = None
        if self._options.cleanup:
            from tokcli.text.cleanup import Cleaner

            cleaner = Cleaner()
        threads = thread_count(jobs, is_compiled=is_native() and self._decoder.takes_parts)
        tokens = text_bytes = bytes_read = 0
        slow, total = SlowBackendWarning(), total_size([file.source for file in files])
        with closing(ordered_map(lambda: lambda task: task(), tasks, threads)) as outputs:
            for output, text in self._joined(outputs):
                text = cleaner.feed(text, is_last=not output.block.continues) if cleaner else text
                write(text)
                tokens, text_bytes = tokens + output.tokens, text_bytes + len(text)
                bytes_read += len(output.block.data)
                slow.note(total or bytes_read)
                progress("decoding", bytes_read, total)
        return DecodeTotals(tokens, text_bytes)

    def _check_tokenizer(self, files: Sequence[IdFile]) -> None:
        makers = {file.listing.path: file.listing.manifest.tokenizer for file in files if file.listing}
        if not makers:
            return
        from tokcli.formats.fingerprint import fingerprint

        ours = fingerprint(self._pipeline)
        for path, maker in makers.items():
            if maker["sha256"] != ours["sha256"]:
                warn(
                    f"{path} says that another tokenizer made these ids (hash {maker['sha256'][:12]}, "
                    f"{maker['vocab_size']:,} tokens), so the text may be wrong; name that one with -t"
                )

    def _tasks(self, file: IdFile) -> Iterator[Callable[[], _Output]]:
        options = self._options
        file = detected(file, options.block_size)
        if file.format in BINARY_FORMATS:
            width = options.width or file.width or width_for(None, self._pipeline.vocab_size)
            for binary in binary_blocks(file, width, options.block_size):
                yield partial(self._decode_binary, binary)
            return
        parse = new_parser(file.format, self._pipeline)
        for block in text_blocks(file.source, options.block_size, may_part=file.format != "jsonl"):
            yield partial(self._decode_lines, block, parse)

    def _decode_binary(self, binary: BinaryBlock) -> _Output:
        block, dtype, ends = binary

        def place(row: int, index: int) -> str:
            before = unpack(ends)[row - 1] if ends and row else 0
            return f"byte {block.offset + (before + index) * int(dtype[2:])}"

        try:
            ids = read_integers(block.data, dtype)
        except NotAnIdError as error:
            problem = unknown_id_message(self._pipeline, error.value)
            raise InputError(f"{block.name}: {place(0, error.index)}: {problem}") from None
        closing = b"\n" * (ends is not None and self._options.ends_lines and not block.continues)
        return self._decode(block, Rows.single(ids) if ends is None else Rows(ids, ends), closing, place)

    def _decode_lines(self, block: Block, parse: Callable[[bytes], Rows]) -> _Output:
        try:
            rows = parse(block.data if block.data.endswith(b"\n") else block.data + b"\n")
        except BadLineError as error:
            raise InputError(f"{block.name}: line {block.line + error.index}: {error}") from None
        closing = b"\n" * (self._options.ends_lines and not block.continues)
        return self._decode(block, rows, closing, lambda row, index: f"line {block.line + row}")

    def _decode(self, block: Block, rows: Rows, closing: bytes, place: Callable[[int, int], str]) -> _Output:
        kept = drop_ids(rows, self._pipeline.special_ids) if self._options.skip_special else rows
        decoder = self._decoder
        try:
            if (block.resumes or block.continues) and (decoder.depends_on_place or not decoder.takes_parts):
                decoder.check(kept)
                return _Output(block, rows.total, None, kept.ids, closing)
            return _Output(block, rows.total, decoder.decode(kept, closing), b"", closing)
        except UnknownIdError:
            known = self._pipeline.decoder_inputs
            row, index, id_ = next(
                (row, index, id_)
                for row, ids in enumerate(rows.lists())
                for index, id_ in enumerate(ids)
                if id_ not in known
            )
            raise InputError(f"{block.name}: {place(row, index)}: {unknown_id_message(self._pipeline, id_)}") from None

    def _joined(self, outputs: Iterable[_Output]) -> Iterator[tuple[_Output, bytes]]:
        """Decode, in order, the parts that depend on their place in a row."""
        held, is_first = bytearray(), True
        for output in outputs:
            if output.text is not None:
                yield output, output.text
                continue
            held += output.ids
            is_last = not output.block.continues
            # The latest id is held back, since it may turn out to be the last.
            ready = len(held) if is_last else max(len(held) - 4, 0) * self._decoder.takes_parts
            rows = Rows.single(bytes(held[:ready]))
            del held[:ready]
            is_due = is_last or ready > 0
            yield (
                output,
                self._decoder.decode(rows, output.closing, has_first=is_first, has_last=is_last) if is_due else b"",
            )
            is_first = is_last or (is_first and not ready)
