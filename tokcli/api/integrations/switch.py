"""The switch that puts our engine inside transformers and tiktoken, wherever a program uses them.

It replaces a few methods of each library's base class. So every object keeps its class and its pickle, however it was
made. This module may be imported while Python starts, before other packages can be, and so imports none.
"""

import os
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_VARIABLE = "TOKCLI_PATCH"
# The module that defines a library's class, and the module of ours that makes its `Replacement`.
_ADAPTERS = {
    "tiktoken": "tiktoken_class",
    "transformers.tokenization_utils_fast": "transformers_class",
    "transformers.tokenization_utils_tokenizers": "transformers_class",
}
_INHERITED = object()

_replacements: "list[Replacement]" = []
turns = 0  # This counts the changes of the switch, so it is odd while the switch is on.


def patch() -> None:
    """Run the tokenizers of transformers and tiktoken on tokcli's engine, with the libraries' own results.

    The libraries may be imported before or after. It also sets TOKCLI_PATCH=1, for the processes that this one starts.
    """
    global turns
    os.environ[_VARIABLE] = "1"
    if turns % 2:
        return
    turns += 1
    sys.meta_path.insert(0, _Finder)
    for replacement in _replacements:
        replacement.apply()
    for name in filter(sys.modules.get, _ADAPTERS):
        _adapt(name)


def unpatch() -> None:
    """Undo `patch`, also for the tokenizers that were loaded since."""
    global turns
    os.environ.pop(_VARIABLE, None)
    if turns % 2:
        turns += 1
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _Finder]
        for replacement in _replacements:
            replacement.undo()


def register_with_vllm() -> None:
    """vLLM calls this in each of its processes, whatever the mode. It warns of a name that is registered twice."""
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry

    TokenizerRegistry.tokenizers["tokcli"] = f"{__package__}.vllm_mode", "Loader"
    RENDERER_REGISTRY.renderers["tokcli"] = RENDERER_REGISTRY.renderers["hf"]


class Replacement:
    """Functions, classes and properties that take the place of a library's own while the switch is on."""

    def __init__(self, owner: Any, members: Mapping[str, Any]) -> None:
        self._owner = owner
        self._members = {name: one for name, one in members.items() if callable(one) or isinstance(one, property)}
        self._replaced: dict[str, Any] = {}
        _replacements.append(self)
        if turns % 2:
            self.apply()

    def apply(self) -> None:
        self._replaced = {name: vars(self._owner).get(name, _INHERITED) for name in self._members}
        for name, member in self._members.items():
            setattr(self._owner, name, member)

    def undo(self) -> None:
        for name, member in self._replaced.items():
            if member is _INHERITED:
                delattr(self._owner, name)
            else:
                setattr(self._owner, name, member)
        self._replaced = {}

    def original(self, name: str) -> Any:
        """Return the library's own member, whether the switch is on or off."""
        member = self._replaced.get(name) or getattr(self._owner, name)
        return getattr(super(self._owner, self._owner), name) if member is _INHERITED else member


def report(message: str, *, is_routine: bool = False) -> None:
    """Say where a tokenizer runs. The switch gives no warning, since a program may treat those as errors."""
    import logging

    logging.getLogger("tokcli").log(logging.DEBUG if is_routine else logging.INFO, message)


class _Finder:
    """Adapts a library as soon as it has been imported."""

    @staticmethod
    def find_spec(name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _ADAPTERS:
            return None
        others = [one for one in sys.meta_path[sys.meta_path.index(_Finder) + 1 :] if hasattr(one, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # One loader may serve many modules, as that of a zip file does.
                    _adapt(name)

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def _adapt(name: str) -> None:
    try:
        import_module(f"{__package__}.{_ADAPTERS[name]}")
    except Exception as error:  # A release that is laid out otherwise must still be imported.
        report(f"{name} is left as it is: {error}")
