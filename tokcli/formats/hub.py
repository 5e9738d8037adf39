"""A model's tokenizer files from the Hugging Face Hub, through huggingface_hub and its cache."""

import os
import re

from tokcli.errors import TokenizerError
from tokcli.formats.config import CONFIG_FILES

_NAME = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@(\S+))?", re.ASCII)
_FILE_SUFFIXES = (".json", ".txt", ".model", ".tiktoken", ".gguf")


def is_hub_name(name: str) -> bool:
    """False for what is more likely a mistyped path, which then gets its own message and no request."""
    return bool(_NAME.fullmatch(name)) and not name.lower().endswith(_FILE_SUFFIXES)


def fetch(name: str) -> str:
    """The directory in the cache that holds the files."""
    from huggingface_hub import constants, errors, hf_hub_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    repository, _, revision = name.partition("@")

    def download(file: str, revision: str | None) -> str | None:
        try:
            return hf_hub_download(repository, file, revision=revision)
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # With no network, the cache may still hold a whole tokenizer that lacks this file.
            unreachable.append(error)
            return None

    unreachable: list[Exception] = []
    showed_progress = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        mains = ("tokenizer.json", "vocab.json", "vocab.txt")
        main = next(filter(None, (download(file, revision or None) for file in mains)), None)
        if main:
            directory = os.path.dirname(main)
            companions = (
                CONFIG_FILES if main.endswith("tokenizer.json") else (*CONFIG_FILES, "merges.txt", "config.json")
            )
            for file in companions:
                download(file, revision or None)
            return directory
    except errors.GatedRepoError:
        raise TokenizerError(
            f"{name} is a gated model; accept its terms at https://huggingface.co/{repository}, then set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise TokenizerError(f"{repository} has no revision {revision}; check the name after the @") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise TokenizerError(
            f"{name} is neither a file here nor a model on the Hub; check the spelling, or set HF_TOKEN"
        ) from None
    except (errors.HfHubHTTPError, OSError) as error:
        unreachable.append(error)
    finally:
        if showed_progress:
            enable_progress_bars()
    if not unreachable:
        raise TokenizerError(f"{name} has no tokenizer.json, vocab.json or vocab.txt; name a model that has one")
    raise TokenizerError(
        f"{name} is not a file here and is not cached, and {_why(unreachable[0], constants.HF_HUB_OFFLINE)}"
    )


def _why(error: BaseException, is_offline: bool) -> str:
    if is_offline:
        return "HF_HUB_OFFLINE forbids a download; unset it, or give a local path"
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    if status:
        return f"the Hub refused it with HTTP {status}; check the spelling and HF_TOKEN, or give a local path"
    if isinstance(error, OSError) and error.strerror:
        return f"the download failed ({error.strerror}); check the cache directory, which HF_HOME sets"
    return "the Hub cannot be reached; check the network, or give a local path"
