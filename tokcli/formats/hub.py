"""A model's tokenizer files from the Hugging Face Hub, through huggingface_hub and its cache."""

import contextlib
import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterator

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import logging as hub_logging
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from tokcli.core.errors import TokenizerError, byte_size, stop
from tokcli.core.limits import LIMITS
from tokcli.core.progress import announce
from tokcli.formats.hf_config import CONFIG_FILES, TEMPLATE_DIRECTORY
from tokcli.formats.hub_cache import parts_of, record_download, recorded_directory
from tokcli.storage import files
from tokcli.storage.remote.failures import Backoff, announce_wait

_WHOLE = "tokenizer.json"
_BESIDE = (*CONFIG_FILES, "config.json", "normalizer.json")
# These are only needed without a tokenizer.json. The pattern finds more where the Hub lists the files.
_BARE = (
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("spm.model", "source.spm", "target.spm", "target_vocab.json", "tiktoken.model", "tekken.json"),
)
_BARE_PATTERN = re.compile(r".*\.tiktoken|.*(token|sp|sentencepiece).*\.model(\.v\w+)?")
_LARGE_FILE = 50_000_000  # bytes, from which a download takes long enough to be mentioned


def fetch(name: str) -> str:
    """Return the directory in the cache that holds the files."""
    backoff = Backoff()
    with _quietly():
        while True:
            try:
                _probe(name)
                return _download(name)
            except TokenizerError:
                raise
            except Exception as error:  # the HTTP client's own errors pass through huggingface_hub
                obstacle = error if _status(error) else error.__cause__ or error
            is_valid = not isinstance(obstacle, errors.HFValidationError)
            if is_valid and (directory := recorded_directory(name, at_any_age=True)):
                return directory
            directory, lacking = _cached_by_others(name) if is_valid else (None, [])
            if (directory and not lacking) or not (_is_busy(obstacle) and backoff.may_retry(obstacle)):
                break
            backoff.wait_or_raise(obstacle)
    if not directory:
        raise TokenizerError(_explain(obstacle, name))
    if lacking:
        stop(
            f"the cache of {name} lacks {', '.join(lacking)}, so its EOS, other special tokens and chat template may "
            f"not be the model's; run once with the Hub in reach, or name {directory} to take it as it is",
            TokenizerError,
        )
    return directory


def model_files(name: str, directory: str) -> tuple[list[str], Callable[[str], str]]:
    """Return the names of all of a model's files, and a function that downloads one and returns its path.

    They come from the commit of the `directory` that `fetch` has given. Without the Hub, what is there has to do.
    """
    repository, folder, _ = parts_of(name)
    commit = os.path.basename(directory.rstrip(os.sep)[: -len(folder) - 1 if folder else None])

    def download(file: str) -> str:
        if files.is_file(path := os.path.join(directory, file)):
            return path
        if sizes[file] >= _LARGE_FILE:
            announce(f"downloading {file} of {name}, {byte_size(sizes[file])}")
        try:
            with _quietly():
                return hub.hf_hub_download(repository, posixpath.join(folder, file), revision=commit)
        except Exception as error:  # the HTTP client's own errors pass through huggingface_hub
            raise TokenizerError(_explain(error.__cause__ or error, name, file)) from None

    try:
        with _quietly():
            _probe(name)
            entries = hub.HfApi().list_repo_tree(repository, folder or None, recursive=True, revision=commit)
            sizes = {posixpath.relpath(one.path, folder or "."): one.size for one in entries if hasattr(one, "size")}
    except Exception as error:
        sizes = dict.fromkeys(files.names_under(directory), 0)
        if not any(file.endswith(".safetensors") for file in sizes):
            raise TokenizerError(_explain(error, name, "model.safetensors")) from None
    return list(sizes), download


def _probe(name: str) -> None:
    """Make one request with no retries. With no network, each download would keep trying for half a minute."""
    repository, folder, revision = parts_of(name)
    try:
        url = hub.hf_hub_url(repository, posixpath.join(folder, _WHOLE), revision=revision)
        hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        if not _is_missing_file(error):
            raise


def _download(name: str) -> str:
    repository, folder, revision = parts_of(name)
    listed, found = None, list[str]()
    try:
        listed = _listing(repository, folder, revision)
    except errors.HfHubHTTPError as error:  # A mirror may list no files, and each name is then tried.
        if _is_busy(error):
            raise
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
    for file in dict.fromkeys((*bare, *_BESIDE, *filter(_is_template, listed or ()))):
        download(file)
    if not directory:
        ggufs = [file for file in listed or () if file.endswith(".gguf")]
        remedy = f"download {ggufs[0]} and name it" if ggufs else "if a folder has them, name it as owner/name/folder"
        if "adapter_config.json" in (listed or ()):
            remedy = "it is an adapter, so name its base model, or merge the two with PEFT's merge_and_unload"
        raise TokenizerError(f"{name} has no tokenizer.json or other tokenizer files on the Hub; {remedy}")
    record_download(name, commit, found)
    return directory


def _listing(repository: str, folder: str, revision: str) -> list[str]:
    """Return the names in the folder and in its folder of templates."""

    def names_in(path: str) -> list[str]:
        entries = hub.HfApi().list_repo_tree(repository, path or None, revision=revision)
        return [posixpath.relpath(entry.path, folder or ".") for entry in entries]

    names = names_in(folder)
    return names + (names_in(posixpath.join(folder, TEMPLATE_DIRECTORY)) if TEMPLATE_DIRECTORY in names else [])


def _cached_by_others(name: str) -> tuple[str | None, list[str]]:
    """Return the directory into which another program has downloaded the model, and the files that it may lack."""
    repository, folder, revision = parts_of(name)

    def state_of(file: str, folder: str = folder) -> object:
        """A state is a path, or a mark that the model has no such file, or None where the cache does not know."""
        return hub.try_to_load_from_cache(repository, posixpath.join(folder, file), revision=revision)

    if not (main := next((path for path in map(state_of, (_WHOLE, *_BARE)) if isinstance(path, str)), None)):
        return None, []
    config = files.read_start(os.path.join(os.path.dirname(main), "tokenizer_config.json"), LIMITS.whole_file // 16)
    needed = [_WHOLE, "tokenizer_config.json", "chat_template.jinja"]
    needed += ["special_tokens_map.json", "added_tokens.json"] * (b'"added_tokens_decoder"' not in config)
    needed += ["config.json"] * (b'"tokenizer_class"' not in config)
    try:  # Newer releases of the library keep the listing of a repository that they download as a whole.
        tree = hub.get_cached_repo_tree(repository, revision=revision)
        listed = [posixpath.relpath(entry.path, folder or ".") for entry in tree]
        needed = [file for file in listed if file in needed or _is_template(file)]
    except (AttributeError, getattr(errors, "CachedRepoTreeNotFoundError", AttributeError)):
        if config and isinstance(state_of(".gitattributes", ""), str):  # Only such a download fetches this file.
            needed = []
    return os.path.dirname(main), [file for file in needed if state_of(file) is None]


def _is_template(file: str) -> bool:
    return file.startswith(f"{TEMPLATE_DIRECTORY}/") and file.endswith(".jinja")


def _is_busy(error: BaseException) -> bool:
    return _status(error) in (429, 500, 502, 503, 504)


def _is_missing_file(error: BaseException) -> bool:
    """A mirror may answer with a bare 404, which huggingface_hub passes on as the cause of another error."""
    is_more = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    return not is_more and 404 in (_status(error), _status(error.__cause__))


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(obstacle: BaseException | None, name: str, file: str = "") -> str:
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
    what = f"{file} of {name}" if file else f"{name} is not a file here and"
    return f"{what} is not cached, and {reason}"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Of the library's log, only its own waits for a rate limit are shown."""

    def is_shown(record: logging.LogRecord) -> bool:
        if wait := re.match(r"Rate limited\. Waiting (\d+)", record.getMessage()):
            announce_wait(int(wait[1]))
        return False

    requests = logging.getLogger("huggingface_hub.utils._http")
    verbosity, level, showed_bars = hub_logging.get_verbosity(), requests.level, not are_progress_bars_disabled()
    hub_logging.set_verbosity(logging.ERROR)
    requests.setLevel(logging.WARNING)
    requests.addFilter(is_shown)
    disable_progress_bars()
    try:
        yield
    finally:
        hub_logging.set_verbosity(verbosity)
        requests.setLevel(level)
        requests.removeFilter(is_shown)
        if showed_bars:
            enable_progress_bars()
