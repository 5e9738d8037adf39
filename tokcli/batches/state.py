"""A saved position in a stream of batches, as plain data that JSON can hold."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tokcli.batches.cursor import Position
from tokcli.batches.feed import FeedPosition
from tokcli.errors import UsageError

FORMAT, VERSION = "tokcli-batches-state", 1
_OCCASIONAL = ("pieces", "batches")


def is_before_safe_defaults(saved: Mapping[str, Any]) -> bool:
    """Tell a position of tokcli 0.1 or 0.2, which has no revision."""
    return isinstance(saved, Mapping) and isinstance(saved.get("order"), Mapping) and "revision" not in saved["order"]


class State(NamedTuple):
    """The position of a stream of batches, which is an epoch and each worker's place in it."""

    epoch: int
    workers: int = 1
    positions: Mapping[int, Position] = {}  # by worker; one that is missing has not begun
    next_worker: int = 0  # whose batch is due

    def to_dict(self, order: dict[str, Any]) -> dict[str, Any]:
        """`order` is all that the order of the examples depends on."""
        positions = [
            {"worker": worker, **position.place._asdict(), "rest": position.rest.tolist()}
            | {name: getattr(position, name) for name in _OCCASIONAL if getattr(position, name)}
            for worker, position in sorted(self.positions.items())
        ]
        return {"format": FORMAT, "version": VERSION, "order": order, **self._asdict(), "positions": positions}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], order: dict[str, Any]) -> "State":
        try:
            if saved["format"] == FORMAT and saved["version"] > VERSION:
                raise UsageError(f"this position has version {saved['version']}; upgrade tokcli to restore it")
            if changed := [name for name in {**order, **saved["order"]} if saved["order"].get(name) != order.get(name)]:
                raise UsageError(f"this position was saved with another {' and '.join(changed)}; use the same again")
            positions = {
                int(entry["worker"]): Position(
                    FeedPosition(*(int(entry[name]) for name in FeedPosition._fields)),
                    np.array(entry["rest"], np.int32),
                    *(int(entry.get(name, 0)) for name in _OCCASIONAL),
                )
                for entry in saved["positions"]
            }
            return cls(int(saved["epoch"]), int(saved["workers"]), positions, int(saved["next_worker"]))
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError, OverflowError, AttributeError):
            raise UsageError("this is not a saved position; give what state_dict returned") from None
