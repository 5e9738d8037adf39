"""A model's tokenizer files from the Hugging Face Hub, through huggingface_hub and its cache."""

import contextlib
import os
from collections.abc import Iterator

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import logging
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from tokcli.errors import TokenizerError
from tokcli.formats.hf.config import CONFIG_FILES

_MAIN_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")
_WORTH_RETRYING = (429, 500, 502, 503, 504)
_PATIENCE = 10  # seconds for the Hub's first answer


def fetch(name: str) -> str:
    """The directory in the cache that holds the files."""
    repository, _, revision = name.partition("@")
    obstacle: BaseException | None = None
    try:
        with _quietly():
            obstacle = _obstacle(repository, revision or None)
            if directory := _download(repository, revision or None, is_offline=obstacle is not None):
                return directory
    except Exception as error:  # the HTTP client's own errors pass through huggingface_hub
        obstacle = error.__cause__ or error
    raise TokenizerError(_explain(obstacle, name))


def _obstacle(repository: str, revision: str | None) -> Exception | None:
    """One request with no retries: with no network, each download would keep trying for half a minute."""
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, _MAIN_FILES[0], revision=revision), timeout=_PATIENCE)
    except Exception as error:
        return None if _is_missing_file(error) or _status(error) in _WORTH_RETRYING else error
    return None


def _download(repository: str, revision: str | None, *, is_offline: bool) -> str | None:
    def download(file: str, revision: str | None) -> str | None:
        try:
            return hub.hf_hub_download(repository, file, revision=revision, local_files_only=is_offline)
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if is_offline or _is_missing_file(error):
                return None
            raise

    main = next(filter(None, (download(file, revision) for file in _MAIN_FILES)), None)
    if main is None:
        return None
    directory = os.path.dirname(main)
    commit = os.path.basename(directory)
    for file in CONFIG_FILES if main.endswith(_MAIN_FILES[0]) else (*CONFIG_FILES, "merges.txt", "config.json"):
        # The cache also knows which files a commit lacks.
        if hub.try_to_load_from_cache(repository, file, revision=commit) is None:
            download(file, commit)
    return directory


def _is_missing_file(error: BaseException) -> bool:
    """A mirror may answer with a bare 404, which huggingface_hub passes on as the cause of another error."""
    is_more = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    return not is_more and 404 in (_status(error), _status(error.__cause__))


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(obstacle: BaseException | None, name: str) -> str:
    repository, _, revision = name.partition("@")
    if obstacle is None:
        return f"{name} has no tokenizer.json or other tokenizer files on the Hub; check the spelling"
    if isinstance(obstacle, errors.GatedRepoError):
        return f"{name} is a gated model; accept its terms at https://huggingface.co/{repository}, then set HF_TOKEN"
    if isinstance(obstacle, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision}; check the name after the @"
    if isinstance(obstacle, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{name} is neither a file here nor a model on the Hub; check the spelling, or set HF_TOKEN"
    if constants.HF_HUB_OFFLINE:
        reason = "HF_HUB_OFFLINE forbids a download; unset it, or give a local path"
    elif status := _status(obstacle):
        reason = f"the Hub refused it with HTTP {status}; check the spelling and HF_TOKEN, or give a local path"
    elif isinstance(obstacle, OSError) and obstacle.filename:
        reason = f"the download failed ({obstacle.strerror}); check the cache directory, which HF_HOME sets"
    else:
        reason = "the Hub cannot be reached; check the network, or give a local path"
    return f"{name} is not a file here and is not cached, and {reason}"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity, showed_bars = logging.get_verbosity(), not are_progress_bars_disabled()
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    disable_progress_bars()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if showed_bars:
            enable_progress_bars()
