"""Components that hold ids, after the ids have changed."""

from collections.abc import Callable
from typing import Any

from tokcli.pipeline.spec import Json


def renumbered(components: Json, new_id: Callable[[int], int]) -> Json:
    """Saved truncation and padding belong to the old model's use, and are left behind."""

    def walk(value: Any, key: str) -> Any:
        if key in ("sep", "cls") and isinstance(value, list):
            return [value[0], new_id(value[1])]
        if key == "ids" and isinstance(value, list):
            return list(map(new_id, value))
        if isinstance(value, dict):
            return {name: walk(item, name) for name, item in value.items()}
        return [walk(item, "") for item in value] if isinstance(value, list) else value

    return components | {
        "post_processor": walk(components.get("post_processor"), ""),
        "truncation": None,
        "padding": None,
    }


def template_ids(components: Json) -> list[int]:
    ids: list[int] = []

    def note(id_: int) -> int:
        ids.append(id_)
        return id_

    renumbered(components, note)
    return ids
