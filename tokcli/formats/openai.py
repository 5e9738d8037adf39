"""OpenAI's names for its encodings and models, and the well-known rank files.

A rank file comes from tiktoken's cache, from our own, or else by one download.
"""

import contextlib
import os
from typing import NamedTuple

from tokcli.core.errors import OutputError, TokenizerError
from tokcli.core.progress import announce
from tokcli.engine.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.engine.pipeline.presets import GPT4_PATTERN, GPT4O_PATTERN, LLAMA3_PATTERN, PRESETS, QWEN2_PATTERN
from tokcli.storage import files
from tokcli.storage.checksums import sha256_of
from tokcli.storage.output import atomic_output, make_directories
from tokcli.storage.urls import is_offline

_END = "<|endoftext|>"

_ADDRESS = "https://openaipublic.blob.core.windows.net/encodings"
_LARGEST = 16 << 20


class KnownRanks(NamedTuple):
    """A published rank file, with the pattern and the special tokens that go with it."""

    name: str  # for OpenAI's, it is also the name of the file
    sha256: str
    pattern: str
    specials: dict[int, str]
    roles: dict[str, str | None] = PRESETS["gpt2"].roles


def _numbered(first: int, names: str) -> dict[int, str]:
    return {id_: f"<|{name}|>" for id_, name in enumerate(names.split(), first)}


_R50K = KnownRanks(
    "r50k_base", "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930", GPT2_PATTERN, {50256: _END}
)
_P50K = _R50K._replace(name="p50k_base", sha256="94b5ca7dff4d00767bc256fdd1b27e5b17361d7b8a5f968547f9f23eb70d2069")
_CL100K = KnownRanks(
    "cl100k_base",
    "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7",
    GPT4_PATTERN,
    _numbered(100257, "endoftext fim_prefix fim_middle fim_suffix") | {100276: "<|endofprompt|>"},
)
_O200K = KnownRanks(
    "o200k_base",
    "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d",
    GPT4O_PATTERN,
    {199999: _END, 200018: "<|endofprompt|>"},
)
_HARMONY = (
    {id_: f"<|reserved_{id_}|>" for id_ in range(199998, 201088)}
    | _O200K.specials
    | {199998: "<|startoftext|>", 200012: "<|call|>"}
    | _numbered(200002, "return constrain")
    | _numbered(200005, "channel start end message")
)
_LLAMA3 = _numbered(
    128000,
    "begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1 finetune_right_pad_id step_id "
    "start_header_id end_header_id eom_id eot_id python_tag image",
) | {128010 + number: f"<|reserved_special_token_{number}|>" for number in range(2, 246)}
_GLM4 = dict(enumerate((_END, "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"), 151329)) | _numbered(
    151335, "system user assistant observation begin_of_image end_of_image begin_of_video end_of_video"
)
_OTHERS = (
    # Qwen's generations share these three, and differ in those that follow.
    KnownRanks(
        "Qwen",
        "b2b1b8dfb5cc5f024bafc373121c6aba3f66f9a5a0269e243470a1de16a33186",
        QWEN2_PATTERN,
        dict(enumerate(PRESETS["qwen2"].specials, 151643)),
        {"bos": None, "eos": _END},
    ),
    KnownRanks(
        "Llama 3",
        "82e9d31979e92ab929cd544440f129d9ecd797b69e327f80f17e1c50d5551b55",
        LLAMA3_PATTERN,
        _LLAMA3,
        {"bos": "<|begin_of_text|>", "eos": "<|end_of_text|>", "pad": "<|finetune_right_pad_id|>"},
    ),
    KnownRanks(
        "GLM-4",
        "5a493598071550244b2ee7f26118f3edec2150b9dfa967929a99052ac83fe716",
        LLAMA3_PATTERN,
        _GLM4,
        {"bos": None, "eos": _END, "pad": _END},
    ),
    # The languages follow these two, and Whisper's generations differ in their number.
    KnownRanks(
        "Whisper",
        "b34b360dbb493e781e479794586d661700670d65564001f23024971d1f2fa126",
        GPT2_PATTERN,
        _numbered(50257, "endoftext startoftranscript"),
    ),
)
BY_HASH = {known.sha256: known for known in (_R50K, _P50K, _CL100K, _O200K, *_OTHERS)}

ENCODINGS = {known.name: known for known in (_R50K, _P50K, _CL100K, _O200K)} | {
    "p50k_edit": _P50K._replace(specials=_P50K.specials | _numbered(50281, "fim_prefix fim_middle fim_suffix")),
    "o200k_harmony": _O200K._replace(specials=_HARMONY, roles={"bos": "<|startoftext|>", "eos": _END}),
}
# A name that ends in * stands for all that start so. The first that fits counts. "gpt2" is the Hub's.
_MODELS = {
    "o200k_harmony": "gpt-oss-*",
    "o200k_base": "o1 o1-* o3 o3-* o4-mini o4-mini-* gpt-5* gpt-4.5-* gpt-4.1 gpt-4.1-* gpt-4o gpt-4o-* chatgpt-4o-* "
    "ft:gpt-4o*",
    "cl100k_base": "gpt-4 gpt-4-* gpt-3.5 gpt-3.5-turbo gpt-3.5-turbo-* gpt-35-turbo gpt-35-turbo-* davinci-002 "
    "babbage-002 text-embedding-ada-002 text-embedding-3-small text-embedding-3-large ft:gpt-4* ft:gpt-3.5-turbo* "
    "ft:davinci-002* ft:babbage-002*",
    "p50k_base": "text-davinci-002 text-davinci-003 code-davinci-001 code-davinci-002 code-cushman-001 "
    "code-cushman-002 davinci-codex cushman-codex",
    "p50k_edit": "text-davinci-edit-001 code-davinci-edit-001",
    "r50k_base": "gpt-2 code-search-babbage-code-001 code-search-ada-code-001 "
    + " ".join(
        f"{size} text-{size}-001 text-similarity-{size}-001 text-search-{size}-doc-001"
        for size in ("ada", "babbage", "curie", "davinci")
    ),
}


def encoding_named(name: str) -> KnownRanks | None:
    """Return the encoding of this name, or the one that the OpenAI model of this name uses."""
    for encoding, models in _MODELS.items():
        if any(name.startswith(model[:-1]) if model[-1] == "*" else name == model for model in models.split()):
            return ENCODINGS[encoding]
    return ENCODINGS.get(name)


def ranks_of(encoding: KnownRanks) -> bytes:
    """Return the file's content. Only content with the known hash is ever used or kept."""
    file = f"{encoding.name}.tiktoken"
    import platformdirs  # It takes 7 ms.

    cache = os.environ.get("TOKCLI_CACHE_DIR") or platformdirs.user_cache_dir("tokcli", appauthor=False)
    own = os.path.join(cache, file)
    for path in (*_in_tiktokens_cache(file), own):
        with contextlib.suppress(OSError), files.open_binary(path) as stream:
            if sha256_of(data := stream.read(_LARGEST)) == encoding.sha256:
                return data
    url = f"{(os.environ.get('TOKCLI_ENCODINGS_URL') or _ADDRESS).rstrip('/')}/{file}"
    state = f"{own} is not the published file" if files.exists(own) else f"{encoding.name} is not cached"
    remedy = f"save {_ADDRESS}/{file} as {own}, or give its path as the tokenizer"
    if is_offline():
        raise TokenizerError(f"{state}, and HF_HUB_OFFLINE forbids a download; {remedy}")
    from tokcli.storage.remote.store import download

    try:
        data = download(url, _LARGEST)
    except OSError as error:
        raise TokenizerError(f"{state}, and its download failed ({error}); {remedy}") from None
    if sha256_of(data) != encoding.sha256:
        raise TokenizerError(f"{state}, and what {url} sent does not have the known SHA-256; {remedy}")
    try:
        make_directories(os.path.dirname(own))
        with atomic_output(own) as write:
            write(data)
    except OutputError:
        announce(f"{own} cannot be written, so each run downloads it; set TOKCLI_CACHE_DIR to another place")
    return data


def _in_tiktokens_cache(file: str) -> list[str]:
    """tiktoken names a file after the SHA-1 of its address. An empty variable turns its cache off."""
    import hashlib

    directory = os.environ.get("TIKTOKEN_CACHE_DIR", os.environ.get("DATA_GYM_CACHE_DIR"))
    if directory is None:
        directory = os.path.join(files.temporary_place(), "data-gym-cache")
    key = hashlib.sha1(f"{_ADDRESS}/{file}".encode(), usedforsecurity=False).hexdigest()
    return [os.path.join(directory, key)] if directory else []
