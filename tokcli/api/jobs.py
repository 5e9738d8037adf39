"""The jobs as Python functions. Their keywords are the fields of their settings, and so the flags of the commands."""

import inspect as signatures
import json
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tokcli.api.integrations.datasets_input import as_file, is_dataset
from tokcli.core.errors import InputError, plural, spelling_options
from tokcli.jobs import convert as job
from tokcli.jobs import inspect as inspecting
from tokcli.jobs.config import read_config
from tokcli.jobs.convert import ConvertSettings, ConvertSummary
from tokcli.jobs.decode import DecodeSettings, DecodeSummary, decode
from tokcli.jobs.encode.job import encode
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.encode.summary import EncodeSummary
from tokcli.jobs.inspect import InspectSettings
from tokcli.jobs.settings import path_of

Arguments = ParamSpec("Arguments")
Settings = TypeVar("Settings")
Result = TypeVar("Result")


def _taking(
    command: str, settings: Callable[Arguments, Settings]
) -> Callable[[Callable[[Settings], Result]], Callable[Arguments, Result]]:
    """Make a function of a settings value take that value's fields, for type checkers and for `help` too."""

    def decorate(run: Callable[[Settings], Result]) -> Callable[Arguments, Result]:
        def function(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            if command == "encode" and is_dataset(inputs := arguments[0] if arguments else keywords.get("inputs")):
                with as_file(inputs) as path:
                    others = {name: value for name, value in keywords.items() if name != "inputs"}
                    return function(path, *arguments[1:], **others)  # type: ignore[arg-type]
            if keywords.get("config") is None:
                return run(settings(*arguments, **keywords))
            given = signature.bind_partial(*arguments, **keywords).arguments
            with spelling_options("keywords"):
                values = read_config(path_of(given["config"]), command, settings, given)  # type: ignore[arg-type]
            known = {name: value for name, value in values.items() if name in signature.parameters}
            return run(settings(**known, **given))  # type: ignore[call-arg]

        for name in ("__name__", "__qualname__", "__doc__"):
            setattr(function, name, getattr(run, name))
        signature = signatures.signature(settings).replace(return_annotation=run.__annotations__["return"])
        function.__signature__ = signature  # type: ignore[attr-defined]
        return function

    return decorate


@_taking("encode", EncodeSettings)
def encode_files(settings: EncodeSettings) -> EncodeSummary:
    """Encode files or directories, as `tokcli encode` does, and return the run's figures and warnings.

    The keywords are the command's flags, with a list for one that is repeatable. `tokenizer` is a Tokenizer, one of
    transformers', or what `load` takes. `inputs` may be one `datasets.Dataset` or `IterableDataset`.
    `output` is needed unless `count=True`; "-" is stdin among the inputs, and stdout as the output.
    An input may be a dict, like a `[[source]]` of a config file; `weight` and `budget` may be dicts by path.
    """
    return encode(settings)


@_taking("decode", DecodeSettings)
def decode_files(settings: DecodeSettings) -> DecodeSummary:
    """Decode files of ids, a manifest or a folder of shards to the file `output`, as `tokcli decode` does.

    The keywords are the command's flags. The result has the run's figures and warnings.
    """
    return decode(settings)


@_taking("convert", ConvertSettings)
def convert(settings: ConvertSettings) -> ConvertSummary:
    """Write a tokenizer in another format, or join the slices of a dataset, as `tokcli convert` does.

    The keywords are the command's flags. Nothing is written unless the result proves to give the same ids.
    """
    return job.convert(settings)


@_taking("inspect", InspectSettings)
def inspect(settings: InspectSettings) -> dict[str, Any]:
    """Describe one tokenizer or a list of them, and return what `tokcli inspect --json` prints.

    The keywords are the command's flags. A `check` that fails raises InputError.
    """
    summary = inspecting.inspect(settings)
    if failed := summary.failures():
        raise InputError(f"{len(failed):,} of {plural(len(summary.checks), 'check')} failed, such as {failed[0]}")
    report: dict[str, Any] = json.loads(json.dumps(summary.report))
    return report
