"""Converting a tokenizer: write it aside, load that, compare it with the source, and only then put it in place."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from tokcli.analysis.equivalence import Comparison, spelled_row, vocabulary_difference
from tokcli.corpus.blocks import blocks_in
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source, total_size
from tokcli.corpus.totals import Totals
from tokcli.errors import OutputError, TokenizerError, logging_warnings, quote, warn
from tokcli.execution.meter import Meter
from tokcli.formats.companion import SUFFIX
from tokcli.formats.detection import is_gguf
from tokcli.formats.export import Export
from tokcli.formats.gguf.metadata import read_metadata
from tokcli.formats.loading import load_pipeline
from tokcli.formats.saving import check_target, warn_of_leftovers, write_files
from tokcli.formats.targets import FORMATS, Destination
from tokcli.models.bpe import Bpe
from tokcli.pipeline.pipeline import Pipeline
from tokcli.progress import Progress
from tokcli.storage import files
from tokcli.storage.output import check_writable, reporting_failure

_SHOWN_ROLES = ("bos", "eos", "pad")


class Conversion(NamedTuple):
    source: Pipeline
    destination: Destination
    export: Export
    texts: int  # that give the same ids
    excused: int  # texts on which the libraries differ
    problems: list[str]  # none if the result is the same tokenizer
    notes: list[str]
    read: Totals  # of the corpus

    @property
    def paths(self) -> list[str]:
        return list(map(self.destination.path, self.export.files))

    def write(self) -> None:
        for note in self.notes:
            warn(note)
        if self.destination.format == "dir":
            warn_of_leftovers(self.source, self.destination.directory, set(self.paths))
        directory = self.destination.directory if self.destination.makes_directory else ""
        write_files(dict(zip(self.paths, self.export.files.values(), strict=True)), directory)


def try_conversion(
    source: Pipeline, destination: Destination, corpus: Sequence[Source], options: ReadOptions, progress: Progress
) -> Conversion:
    """Nothing is written to the destination yet."""
    export = destination.export(source)
    _check_destination(source, destination, export)
    result = _loaded(export, destination)
    comparison, read = Comparison(source, result), Totals()
    comparison.check_built_in()
    meter = Meter(progress, "encoding", total_size(corpus))
    for block in blocks_in(Reader(options).places(corpus)):
        comparison.check((parsed := block.parse()).documents)
        read.add(Totals.of(parsed))
        meter.advance(parsed.bytes_read)
    read.losses.warn()
    problems = [*export.losses, *filter(None, [vocabulary_difference(source, result)])]
    if isinstance(source.model, Bpe) and source.model.dropout != getattr(result.model, "dropout", 0):
        problems.append("the tokenizer's own dropout would be lost")
    if difference := comparison.smallest_difference():
        before, after = map(spelled_row, (source, result), difference.rows)
        problems.append(f"the text {quote(difference.text)} gives {before}, and would give {after}")
    notes = [f"ids differ for {kind}, as in {quote(text)}" for kind, text in comparison.library_differences()]
    notes += [*export.notes, *_lost_settings(source, result, destination, has_notes=bool(export.notes))]
    return Conversion(
        source, destination, export, comparison.texts - comparison.excused, comparison.excused, problems, notes, read
    )


def _check_destination(source: Pipeline, destination: Destination, export: Export) -> None:
    main = destination.path(destination.name)
    if destination.format == "dir":
        check_target(source, os.path.join(main, ""))
    check_writable(
        destination.directory if destination.makes_directory else main, makes_directories=destination.makes_directory
    )
    if is_gguf(main) and _holds_weights(main):
        raise OutputError(f"{main} holds a model's weights, which would be lost; name another file")
    if files.exists(main + SUFFIX) and destination.name + SUFFIX not in export.files:
        raise OutputError(f"{main + SUFFIX} would be read along with the new file; remove it, or name another file")
    if (
        destination.makes_directory
        and "tokenizer.json" not in export.files
        and files.exists(destination.path("tokenizer.json"))
    ):
        warn(f"{destination.path('tokenizer.json')} is read in place of the new files if the directory is named")


def _holds_weights(path: str) -> bool:
    try:
        return read_metadata(path).tensors > 0
    except TokenizerError:
        return True  # there is no telling


def _loaded(export: Export, destination: Destination) -> Pipeline:
    with (
        reporting_failure(files.temporary_place()),
        files.temporary_directory() as directory,
        logging_warnings(is_shown=False),  # they would name these files; the comparison finds what matters
    ):
        write_files({os.path.join(directory, name): content for name, content in export.files.items()}, "")
        try:
            return load_pipeline(os.path.join(directory, destination.name))
        except TokenizerError as error:
            problem = str(error).replace(directory + os.sep, "").rpartition("; ")[0] or error
            raise TokenizerError(f"the result would not load ({problem}); choose another format") from None


def _lost_settings(source: Pipeline, result: Pipeline, destination: Destination, *, has_notes: bool) -> list[str]:
    roles = [role.upper() for role in _SHOWN_ROLES if source.role_id(role) not in (None, result.role_id(role))]
    lost = [f"which token is {' or '.join(roles)}"] * bool(roles)
    if source.definition.settings.get("chat_template") and not FORMATS[destination.format].holds_settings:
        lost.append("the chat template")
    if source.template.around(True) != result.template.around(True) and not has_notes:
        lost.append("the BOS and EOS template")
    if not lost:
        return []
    remedy = "a directory as DEST keeps that" if destination.name else "a role needs a --special token"
    return [f"{destination.name or destination.directory} has no place for {', nor for '.join(lost)}; {remedy}"]
