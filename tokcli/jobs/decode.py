"""The decode job: files of ids back to text."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import accumulate

from tokcli.core.background import Background
from tokcli.core.errors import UsageError, flag, quote, require_choice, stop
from tokcli.core.options import INPUT, option, repeated, switch, whole_number
from tokcli.core.progress import Progress, no_progress
from tokcli.corpus.blocks import Totals
from tokcli.corpus.sources import Source, total_size
from tokcli.dataset.blocks import IdReader
from tokcli.dataset.decoding import DecodedBlock, DecodeTask, Spelling, as_record
from tokcli.dataset.files import IdFile, apparent_width, for_training, open_id_files, other_tokenizers
from tokcli.dataset.formats import FORMATS, check_suffix, format_by_header, format_named, implied_format
from tokcli.dataset.formats.base import WIDTHS
from tokcli.engine.decoder import Cleaner, RowDecoder
from tokcli.engine.kernels.rows import Rows, drop_ids
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor
from tokcli.jobs.running import Summary, plain_output, protect_inputs, run_job, sources_summary
from tokcli.jobs.settings import (
    OUTPUT,
    CodingSettings,
    Paths,
    Texts,
    argument_bytes,
    inputs_option,
    listed,
    optional_path,
    output_option,
    paths_in,
    tokenizer_files,
    tokenizer_name,
    with_dictionary,
)
from tokcli.rows.parts import DecodedRow
from tokcli.rows.table import LABELS
from tokcli.storage.files import StrPath
from tokcli.storage.output import STDOUT, is_stream

_CHECKED_AHEAD = 1 << 28  # bytes


@dataclass(frozen=True, eq=False, repr=False)
class DecodeSettings(CodingSettings):
    """The flags of `tokcli decode`."""

    inputs: Paths = inputs_option("Files of ids, a manifest or a folder")
    _: KW_ONLY
    text: Texts = repeated("Decode this, not files.", INPUT, "IDS")
    input_format: str | None = option("Default: by manifest, header or suffix, else ids.", INPUT, choices=FORMATS)
    field: str | None = option(
        "The column of ids, such as labels. Default: input_ids, else both sides of a preference pair.",
        INPUT,
        "NAME",
        excludes=("tokens", "documents", "origin"),
    )
    dtype: str | None = option("For bin. Default: the manifest's, else uint16 if it fits.", INPUT, choices=WIDTHS)
    tokens: str | None = option(
        "Only these tokens of a dataset, from 0 and without B.", INPUT, "A:B", excludes=("text",)
    )
    documents: str | None = option("Only these documents.", INPUT, "A:B", excludes=("text", "tokens"))
    origin: bool = switch("Write JSON lines with each document's text, source and line.", OUTPUT, excludes=("text",))
    output: StrPath | None = output_option("Default: stdout.")
    format: str | None = option("text, or jsonl with a record for each document. Default: by suffix.", OUTPUT, "FORMAT")
    unit: str = option(
        "line ends each document with LF; file does not.", OUTPUT, choices=("line", "file"), default="line"
    )
    skip_special: bool = switch("Leave out special tokens.", OUTPUT)
    cleanup: bool = switch("Close gaps before punctuation and clitics.", OUTPUT)


@dataclass(kw_only=True, eq=False)
class DecodeSummary(Summary):
    """What `decode_files` returns."""

    documents: int  # in the formats that mark where they end
    bytes: int  # of text
    tokens: int


def decode(settings: DecodeSettings, progress: Progress = no_progress) -> DecodeSummary:
    return run_job(settings, partial(_decode, settings, progress))


def _decode(settings: DecodeSettings, progress: Progress) -> DecodeSummary:
    if settings.format in FORMATS and settings.format != "jsonl":  # Only ids can have such a format.
        settings = replace(settings, format=None, input_format=settings.input_format or settings.format)
    output, files = _checked_output(settings), _files(settings)
    writes_records = _writes_records(settings, output, files)
    pipeline = with_dictionary(settings.load(settings.tokenizer), settings.dictionary)
    for problem in other_tokenizers(files, pipeline, of_targets=settings.field == LABELS):
        stop(f"{problem}; name that one with {flag('-t')}")
    is_binary = any(file.format.is_binary for file in files)  # Its documents have to be found first.
    if settings.tokens or settings.documents or settings.origin or (writes_records and is_binary):
        return _decode_stretch(settings, files, pipeline, output, writes_records)
    formats = frozenset(file.format for file in files)
    if settings.field and not all(format_.holds_columns for format_ in formats):
        raise UsageError(f"{flag('--field')} chooses a column, which only jsonl and parquet have; leave it out")
    spelling = Spelling(settings.unit == "line", settings.skip_special, writes_records, settings.cleanup)
    task, reads_records = (
        DecodeTask(pipeline, formats, spelling, settings.field),
        bool(writes_records or settings.field),
    )
    total, totals = total_size([file.source for file in files]), Totals()
    executor, meter = LocalExecutor(settings.jobs, total), Meter(progress, "decoding", total)

    def width(file: IdFile) -> int:
        return WIDTHS[settings.dtype] if settings.dtype else file.width or (2 if pipeline.vocab_size <= 1 << 16 else 4)

    for file in () if settings.dtype else files:
        _require_width(file, width(file))
    background, sizes = Background(executor.workers), accumulate(file.source.size or 0 for file in files)
    # What has gone to a stream cannot be taken back, so there the first files are checked before any of it.
    checked = sum(size <= _CHECKED_AHEAD for size in sizes) if is_stream(output) else 0
    for file in files[:checked]:
        file.check_ahead()
    files[checked:] = [file.checksummed(background) for file in files[checked:]]
    with background, plain_output(output, background, syncs=not settings.no_sync) as writer:
        with closing(
            executor.map(task, IdReader(width, task.block_size, keeps_records=reads_records).places(files))
        ) as blocks:
            joined = _joined(blocks, task, files)
            for block, texts in _cleaned_up(joined) if settings.cleanup and not writes_records else joined:
                while checked < block.file - 1:  # The hash of the file just before may still be under way.
                    files[checked].check_checksums()
                    checked += 1
                for text in texts:
                    writer.write(text)
                totals.count(files[block.file].source.input, block.rows, sum(map(len, texts)), block.tokens)
                meter.advance(block.bytes_read)
        writer.flush()
        for file in files[checked:]:
            file.check_checksums()
    return _summary(settings, output, totals)


def _writes_records(settings: DecodeSettings, output: str, files: list[IdFile]) -> bool:
    require_choice("format", settings.format or "text", ("text", "jsonl"))
    jsonl, is_named = format_named("jsonl"), settings.unit == "line" and not is_stream(output)
    # A whole file comes back as whatever it was, under any name.
    is_implied = is_named and implied_format(output) is jsonl
    if settings.origin and settings.format == "text":
        raise UsageError(f"{flag('--origin', True)} writes JSON lines; leave out {flag('--format', 'text')}")
    if settings.format == "jsonl" and files[0].format is jsonl and not (settings.input_format or is_implied):
        raise UsageError(
            f"{flag('--format', 'jsonl')} is the output's, and the input is jsonl too; add "
            f"{flag('--input-format', 'jsonl')} "
            "for JSON lines, or leave it out for plain text"
        )
    writes_records = bool(settings.origin or settings.format == "jsonl" or (is_implied and not settings.format))
    if is_named and not is_implied:
        check_suffix(output, jsonl if writes_records else None)
    return writes_records


def _summary(settings: DecodeSettings, output: str, totals: Totals) -> DecodeSummary:
    return DecodeSummary(
        documents=totals.documents,
        bytes=totals.text_bytes,
        tokens=totals.tokens,
        files=[output] * (output != STDOUT),
        sources=sources_summary(paths_in(settings.inputs) or ["<text>"], totals),
    )


def _decode_stretch(
    settings: DecodeSettings, files: list[IdFile], pipeline: Pipeline, output: str, writes_records: bool
) -> DecodeSummary:
    from tokcli.dataset.reader import Dataset  # It brings NumPy.

    dataset = Dataset([file._replace(width=WIDTHS.get(settings.dtype or "", file.width)) for file in files], pipeline)
    if settings.tokens:
        tokens = _range(flag("--tokens"), settings.tokens, dataset.tokens)
        documents = range(dataset.document_at(tokens[0]), dataset.document_at(tokens[-1]) + 1)
    else:
        tokens = None
        documents = (
            _range(flag("--documents"), settings.documents, dataset.documents)
            if settings.documents
            else range(dataset.documents)
        )
    decoder, totals = RowDecoder(pipeline), Totals()
    closing = b"\n" * (settings.unit == "line" and not files[0].format.is_flat)
    with Background() as background, plain_output(output, background, syncs=not settings.no_sync) as writer:
        for document in documents:
            rows = Rows.single(dataset.ids_of(document, tokens))
            text = decoder.decode(drop_ids(rows, pipeline.special_ids) if settings.skip_special else rows, b"")
            text = Cleaner().feed(text, is_last=True) if settings.cleanup else text
            totals.count(0, 1, len(text), rows.total)
            origin = {**dataset.origin(document), "document": document} if settings.origin else {}
            writer.write(as_record({"text": text}, origin) if writes_records else text + closing)
        writer.flush()
    return _summary(settings, output, totals)


def _range(named: str, text: str, size: int) -> range:
    first, colon, last = str(text).partition(":")
    try:
        start = whole_number(first or 0)
        stop = whole_number(last or size) if colon else start + 1
    except ValueError:
        start = stop = 0
    if not 0 <= start < min(stop, size):
        raise UsageError(f"{named} cannot be {quote(text)}; give A:B with A below B, and below the dataset's {size:,}")
    return range(start, min(stop, size))


def _require_width(file: IdFile, width: int) -> None:
    """Wider ids that are read two bytes at a time are all in the vocabulary, so no error would show it."""
    source = file.source
    if file.format.name == "bin" and not file.listing and source.file and source.is_repeatable:
        head = source.head()
        if not format_by_header(head) and (apparent := apparent_width(head)) and apparent > width:
            remedy = f"give {flag('--dtype', 'uint32')}" if apparent == 4 else "save them as .npy"
            stop(f"{source.name} seems to have ids of {apparent} bytes; {remedy}, or {flag('--dtype')} uint{8 * width}")


def _checked_output(settings: DecodeSettings) -> str:
    if settings.text and settings.inputs:
        raise UsageError(f"give {flag('--text')} or files, not both")
    if not settings.text and not settings.inputs:
        raise UsageError('there is no input; name its files, or "-" for stdin')
    if not (output := optional_path(settings.output)):
        raise UsageError(f'the text has no place to go; give {flag("-o")} a file, or "-" for stdout')
    return output


def _files(settings: DecodeSettings) -> list[IdFile]:
    def typed(text: str) -> Source:
        return Source("--text", "", None, None, read=lambda size: iter([argument_bytes(text) + b"\n"]))

    paths = paths_in(settings.inputs)
    if any(isinstance(one, Mapping) and one.keys() - {"path"} for one in listed(settings.inputs)):
        raise UsageError("a source of ids has only a path; leave out its other keys")
    files = [IdFile(typed(text), format_named(settings.input_format or "ids")) for text in listed(settings.text)]
    files = files or for_training(open_id_files(paths, settings.input_format), paths)
    others = [*tokenizer_files(tokenizer_name(settings.tokenizer)), settings.vocab, settings.config, *paths]
    others += [tokenizer_name(settings.dictionary)] if settings.dictionary else []
    others += [name for file in files for name in file.format.file_names(file.source.name)[1:]]
    others += {file.listing.path for file in files if file.listing}
    protect_inputs([optional_path(settings.output)], [file.source for file in files], others)
    if settings.dtype and not any(file.format.is_binary for file in files):
        raise UsageError(f"{flag('--dtype')} is for binary input; add {flag('--input-format', 'bin')}")
    return files


_Joined = Iterator[tuple[DecodedBlock, list[bytes]]]


def _joined(blocks: Iterable[DecodedBlock], task: DecodeTask, files: list[IdFile]) -> _Joined:
    row = None
    for block in blocks:
        if isinstance(block.text, bytes):
            yield block, [block.text]
            continue
        row = row or DecodedRow(task.decoder, files[block.file].source.name)
        texts = [*row.add(block.text, is_last=not block.continues), block.closing]
        yield block, [text for text in texts if text]
        row = row if block.continues else None


def _cleaned_up(joined: _Joined) -> _Joined:
    cleaner = Cleaner()
    for block, texts in joined:
        yield block, [cleaner.feed(b"".join(texts), is_last=not block.continues)]
