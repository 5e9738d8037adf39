"""The proof of a conversion: write the result aside, load that, and compare it with the source."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from tokcli.errors import OutputError, TokenizerError, logging_warnings, note, quote, warn
from tokcli.formats.companion import SUFFIX
from tokcli.formats.detection import is_gguf
from tokcli.formats.equivalence import Comparison, spelled_row, vocabulary_difference
from tokcli.formats.export import Export
from tokcli.formats.gguf.metadata import read_metadata
from tokcli.formats.loading import load_pipeline
from tokcli.formats.saving import refuse_dictionary, require_roles, write_files
from tokcli.formats.targets import FORMATS, Destination
from tokcli.kernels.blocks import Documents
from tokcli.models.bpe import Bpe
from tokcli.pipeline.pipeline import Pipeline
from tokcli.storage import files
from tokcli.storage.local import reporting_failure
from tokcli.storage.output import check_writable

_SHOWN_ROLES = ("bos", "eos", "pad")


class Proof(NamedTuple):
    """The result of comparing a converted tokenizer with its source."""

    export: Export
    texts: int  # these give the same ids
    excused: int  # on these texts the libraries differ
    problems: list[str]  # there are none if the result is the same tokenizer
    notes: list[str]  # on how the format's own library runs it
    lost_settings: list[str]  # for which the chosen format has no place

    def report(self) -> None:
        for message in (*self.problems, *self.lost_settings):
            warn(message)
        for message in self.notes:
            note(f"Note: {message}")


def prove(
    source: Pipeline,
    destination: Destination,
    corpus: Iterable[Documents] = (),
    *,
    export: Export | None = None,
    roles: Iterable[str] = (),
) -> Proof:
    """Nothing is written to the destination. The result has to keep the `roles` that the user has given."""
    export = export or destination.export(source)
    _check_destination(source, destination, export)
    result = _loaded(export, destination)
    require_roles(source, result, roles, destination.path(destination.name))
    comparison = Comparison(source, result)
    comparison.check_built_in()
    for documents in corpus:
        comparison.check(documents)
    problems = [*export.losses, *filter(None, [vocabulary_difference(source, result)])]
    if isinstance(source.model, Bpe) and source.model.dropout != getattr(result.model, "dropout", 0):
        problems.append("the tokenizer's own dropout would be lost")
    if difference := comparison.smallest_difference():
        before, after = map(spelled_row, (source, result), difference.rows)
        problems.append(f"the text {quote(difference.text)} gives {before}, and would give {after}")
    notes = [f"ids differ for {kind}, as in {quote(text)}" for kind, text in comparison.library_differences()]
    lost = _lost_settings(source, result, destination)
    if source.template.around(True) == result.template.around(True):
        notes += export.notes
    else:
        lost += export.notes or [f"{destination.name} has no place for the BOS and EOS template"]
    return Proof(export, comparison.texts - comparison.excused, comparison.excused, problems, notes, lost)


def refuse_to_replace_weights(path: str) -> None:
    try:
        holds_weights = is_gguf(path) and read_metadata(path).tensors > 0
    except TokenizerError:
        holds_weights = True  # there is no telling
    if holds_weights:
        raise OutputError(f"{path} holds a model's weights, which would be lost; name another file")


def _check_destination(source: Pipeline, destination: Destination, export: Export) -> None:
    main = destination.path(destination.name)
    refuse_dictionary(source)
    is_new = destination.makes_directory
    check_writable(destination.directory if is_new else main, makes_directories=is_new)
    refuse_to_replace_weights(main)
    if files.exists(main + SUFFIX) and destination.name + SUFFIX not in export.files:
        raise OutputError(f"{main + SUFFIX} would be read along with the new file; remove it, or name another file")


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


def _lost_settings(source: Pipeline, result: Pipeline, destination: Destination) -> list[str]:
    roles = [role.upper() for role in _SHOWN_ROLES if source.role_id(role) not in (None, result.role_id(role))]
    lost = [f"which token is {' or '.join(roles)}"] * bool(roles)
    if source.definition.settings.get("chat_template") and not FORMATS[destination.format].holds_settings:
        lost.append("the chat template")
    if not lost:
        return []
    remedy = "a directory as DEST keeps that" if destination.name else "a role needs a --special token"
    return [f"{destination.name or destination.directory} has no place for {', nor for '.join(lost)}; {remedy}"]
