"""A model's folder, here or on the Hub: its configs, its weights, and the other files that belong with them."""

import os
import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple

from tokcli.core.errors import InputError, UsageError, flag, note, quote
from tokcli.engine.pipeline.spec import Json
from tokcli.formats.hf_config import read_object
from tokcli.formats.loading import fetch_directory
from tokcli.formats.model_config import sections
from tokcli.formats.safetensors import Shard, read_shard
from tokcli.formats.text_files import naming, parse_json, read_whole
from tokcli.storage import files
from tokcli.storage.input import reporting
from tokcli.storage.urls import is_url

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
INDEX = "model.safetensors.index.json"

_SINGLE, _MODULES = "model.safetensors", "modules.json"
# These say nothing of ids: a processor's and sentence-transformers' settings, the model's code, its card and licence.
_CARRIED = re.compile(
    r"(?i)[^/]*config[^/]*\.json|(modules|chat_template)\.json|[^/]*\.py|(readme|licen[cs]e|notice|use_policy)[^/]*"
)
_PICKLED = re.compile(r"(?!training_args|rng_state|optimizer|scheduler).*\.(bin|pth?|ckpt|h5|msgpack)")
_OTHER_WEIGHTS = re.compile(rf"{_PICKLED.pattern}|.*\.(safetensors|gguf|onnx|tflite|ot|mlmodel)")
_QUANTIZED = re.compile(r".*[._](qweight|qzeros|absmax|weight_scale|weight_scale_inv|weight_packed|SCB)")


class Checkpoint(NamedTuple):
    """A model whose files are all on this machine. Files go by their names in its directory."""

    name: str  # as the user gave it
    directory: str
    configs: dict[str, Json]
    shard_index: Json | None
    shards: dict[str, Shard]
    carried: dict[str, bytes]


def open_checkpoint(name: str | None) -> Checkpoint:
    """Whatever is refused for its files' names or its config is refused before any weights are downloaded."""
    if name is None or is_url(name) or files.is_file(name):
        raise UsageError(
            f"{flag('--with-weights', True)} needs a model, and {name or 'a Tokenizer'} is not one; give its folder on "
            "this machine, or its name on the Hub"
        )
    if files.is_directory(name):
        directory = os.path.abspath(name)
        with reporting(name):
            names = files.names_under(directory)
        return _opened(name, directory, names, lambda file: os.path.join(directory, file))
    from tokcli.formats.hub import model_files

    directory = fetch_directory(name)
    return _opened(name, directory, *model_files(name, directory))


def _opened(name: str, directory: str, names: list[str], fetch: Callable[[str], str]) -> Checkpoint:
    """`fetch` returns a file's path, and downloads it if need be."""

    def read(file: str) -> Json:
        with naming(path := fetch(file)):
            return read_object(path).value

    _require_safetensors(name, [file for file in names if "/" not in file])
    configs = {file: read(file) for file in (CONFIG, GENERATION_CONFIG) if file in names}
    if any(part.get("quantization_config") or part.get("quantization") for part in sections(configs[CONFIG])):
        raise quantized(name, f"its {CONFIG} says so")
    carried = {}
    for file in (*filter(_CARRIED.fullmatch, names), *_module_files(names, fetch)):
        if file not in (*configs, "tokenizer_config.json"):
            with reporting(path := fetch(file)), files.open_binary(path) as stream:
                carried[file] = stream.read()
    index = None if _SINGLE in names else read(INDEX)
    shards = {file: read_shard(fetch(file)) for file in ([_SINGLE] if index is None else _listed(name, index, names))}
    for tensor in (tensor for shard in shards.values() for tensor in shard.tensors if _QUANTIZED.fullmatch(tensor)):
        raise quantized(name, f"it has the tensor {tensor}")
    stale = {
        file.partition("/")[0] for file in names - shards.keys() - carried.keys() if _OTHER_WEIGHTS.fullmatch(file)
    }
    if stale:
        note(f"Left out {', '.join(sorted(stale))}, whose weights are for the old vocabulary")
    return Checkpoint(name, directory, configs, index, shards, carried)


def quantized(name: str, sign: str) -> InputError:
    return InputError(f"{name} is quantized ({sign}); adapt the model that it was made from, and quantize the result")


def _require_safetensors(name: str, names: list[str]) -> None:
    if "adapter_config.json" in names:
        raise InputError(
            f"{name} is an adapter, without the embeddings of its model; merge the two with PEFT's merge_and_unload, "
            "save that, and name it"
        )
    if _SINGLE in names or INDEX in names:
        if CONFIG not in names:
            raise InputError(f"{name} has no {CONFIG}, without which transformers cannot load it; add the model's own")
    elif other := next((file for file in names if file.endswith(".safetensors")), None):
        raise InputError(f"{name} has {other}, but no {_SINGLE} or {INDEX}; rename it, or add the index of the shards")
    elif other := next(filter(_PICKLED.fullmatch, names), None):
        raise InputError(
            f"{name} has its weights in {other}, and tokcli reads only safetensors, since a pickle can run code; load "
            "the model in transformers, write it with save_pretrained, and name that folder"
        )
    elif other := next((file for file in names if file.endswith(".gguf")), None):
        raise quantized(name, f"it has only {other}")
    else:
        raise InputError(f"{name} has no {_SINGLE}; name the model's folder, or leave out {flag('--with-weights')}")


def _listed(name: str, index: Json, names: list[str]) -> list[str]:
    places = index.get("weight_map")
    if not (places and isinstance(places, dict) and isinstance(index.get("metadata", {}), dict)):
        raise InputError(f"{name}: {INDEX} has no weight_map, or bad metadata; download it again")
    for file in (file for file in places.values() if file not in names):
        raise InputError(f"{name} lacks {quote(file)}, which its {INDEX} lists; download that file")
    return sorted(set(places.values()))


def _module_files(names: list[str], fetch: Callable[[str], str]) -> list[str]:
    """sentence-transformers keeps each layer that follows the model in a folder, which no id concerns."""
    if _MODULES not in names:
        return []
    data = read_whole(path := fetch(_MODULES))
    with naming(path):
        modules = parse_json(data)
    if not (isinstance(modules, list) and all(isinstance(module, dict) for module in modules)):
        raise InputError(f"{path}: expected a list of modules; mend the file or download it again")
    folders = [module["path"] for module in modules if module.get("path")]
    return [file for file in names if posixpath.dirname(file) in folders]
