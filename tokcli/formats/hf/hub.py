"""A model's tokenizer files from the Hugging Face Hub, through huggingface_hub and its cache."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import logging
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from tokcli.errors import TokenizerError, warn
from tokcli.formats.hf.config import CONFIG_FILES, TEMPLATE_DIRECTORY
from tokcli.formats.hf.hub_cache import parts_of, record_download, recorded_directory

_WHOLE = "tokenizer.json"
_BESIDE = (*CONFIG_FILES, "config.json", "normalizer.json")
# These are only needed without a tokenizer.json. The pattern finds more where the Hub lists the files.
_BARE = (
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("spm.model", "source.spm", "target.spm", "target_vocab.json", "tiktoken.model", "tekken.json"),
)
_BARE_PATTERN = re.compile(r".*\.tiktoken|.*(token|sp|sentencepiece).*\.model(\.v\w+)?")
_WORTH_RETRYING = (429, 500, 502, 503, 504)


def fetch(name: str) -> str:
    """Return the directory in the cache that holds the files."""
    repository, folder, revision = parts_of(name)
    obstacle: BaseException | None
    with _quietly():
        try:
            if (obstacle := _obstacle(repository, posixpath.join(folder, _WHOLE), revision)) is None:
                return _download(name)
        except TokenizerError:
            raise
        except Exception as error:  # the HTTP client's own errors pass through huggingface_hub
            obstacle = error if _status(error) else error.__cause__ or error
        is_valid = not isinstance(obstacle, errors.HFValidationError)
        if is_valid and (directory := recorded_directory(name, at_any_age=True) or _cached_by_others(name)):
            return directory
    raise TokenizerError(_explain(obstacle, name))


def _obstacle(repository: str, file: str, revision: str) -> Exception | None:
    """Make one request with no retries. With no network, each download would keep trying for half a minute."""
    try:
        url = hub.hf_hub_url(repository, file, revision=revision)
        hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        return None if _is_missing_file(error) or _status(error) in _WORTH_RETRYING else error
    return None


def _download(name: str) -> str:
    repository, folder, revision = parts_of(name)
    listed, found, is_busy = None, list[str](), False
    try:
        listed = _listing(repository, folder, revision)
    except errors.HfHubHTTPError as error:  # a mirror may list no files, and each name is then tried
        is_busy = _status(error) in _WORTH_RETRYING
    directory = commit = ""

    def download(file: str) -> bool:
        nonlocal directory, commit
        if listed is not None and file not in listed:
            return False
        try:  # all files come from the commit of the first
            path = hub.hf_hub_download(repository, posixpath.join(folder, file), revision=commit or revision)
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if _is_missing_file(error):
                return False
            raise
        directory = directory or path[: -len(file) - 1]
        commit = os.path.basename(directory[: -len(folder) - 1] if folder else directory)
        found.append(file)
        return True

    bare = [] if download(_WHOLE) else [*_BARE, *filter(_BARE_PATTERN.fullmatch, listed or ())]
    templates = [file for file in listed or () if file.startswith(f"{TEMPLATE_DIRECTORY}/") and file.endswith(".jinja")]
    for file in dict.fromkeys((*bare, *_BESIDE, *templates)):
        download(file)
    if not directory:
        ggufs = [file for file in listed or () if file.endswith(".gguf")]
        remedy = f"download {ggufs[0]} and name it" if ggufs else "if a folder has them, name it as owner/name/folder"
        raise TokenizerError(f"{name} has no tokenizer.json or other tokenizer files on the Hub; {remedy}")
    if is_busy:
        warn(f"the Hub would not list the files of {name}, so any {TEMPLATE_DIRECTORY} are missing; run again later")
    else:
        record_download(name, commit, found)
    return directory


def _listing(repository: str, folder: str, revision: str) -> list[str]:
    """Return the names in the folder and in its folder of templates."""

    def names_in(path: str) -> list[str]:
        entries = hub.HfApi().list_repo_tree(repository, path or None, revision=revision)
        return [posixpath.relpath(entry.path, folder or ".") for entry in entries]

    names = names_in(folder)
    return names + (names_in(posixpath.join(folder, TEMPLATE_DIRECTORY)) if TEMPLATE_DIRECTORY in names else [])


def _cached_by_others(name: str) -> str | None:
    """Return the directory into which another program has downloaded the model, and warn of what it left out."""
    repository, folder, revision = parts_of(name)
    # A state is a path, or a mark that the model has no such file, or None where the cache does not know.
    states = {
        file: hub.try_to_load_from_cache(repository, posixpath.join(folder, file), revision=revision)
        for file in (_WHOLE, *_BARE, "tokenizer_config.json", "chat_template.jinja")
    }
    main = next((path for file in (_WHOLE, *_BARE) if isinstance(path := states[file], str)), None)
    unknown = [file for file in (_WHOLE, "tokenizer_config.json", "chat_template.jinja") if states[file] is None]
    if main and unknown:
        warn(
            f"{name} is read from a cache that lacks {' and '.join(unknown)}, so its special tokens and chat "
            "template may not be the model's; run once with the Hub in reach"
        )
    return main and os.path.dirname(main)


def _is_missing_file(error: BaseException) -> bool:
    """A mirror may answer with a bare 404, which huggingface_hub passes on as the cause of another error."""
    is_more = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    return not is_more and 404 in (_status(error), _status(error.__cause__))


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(obstacle: BaseException | None, name: str) -> str:
    repository, _, revision = parts_of(name)
    if isinstance(obstacle, errors.GatedRepoError):
        return f"{name} is a gated model; accept its terms at https://huggingface.co/{repository}, then set HF_TOKEN"
    if isinstance(obstacle, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision}; check the name after the @"
    if isinstance(obstacle, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{name} is neither a file here nor a model on the Hub; check the spelling, or set HF_TOKEN"
    if constants.HF_HUB_OFFLINE:
        reason = "HF_HUB_OFFLINE forbids a download; unset it, or give a local path"
    elif (status := _status(obstacle)) and (status >= 500 or status == 429):
        reason = f"the Hub is down or busy (HTTP {status}); try again later, or give a local path"
    elif "Timeout" in type(obstacle).__name__:
        reason = "the Hub did not answer in time; raise HF_HUB_ETAG_TIMEOUT, or give a local path"
    elif status:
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
