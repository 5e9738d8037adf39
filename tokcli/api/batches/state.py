"""The saved position of a stream of batches, which is plain data that JSON can hold."""

from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokcli.api.batches.cursor import Position
from tokcli.api.batches.feed import FeedPosition
from tokcli.core.errors import UsageError

FORMAT, VERSION = "tokcli-batches-state", 2
_COUNTS = ("pieces", "batches", "left")


class State(NamedTuple):
    """An epoch and the place in it. There is one place, unless each worker reads a share of its own."""

    epoch: int
    step: int = 0
    workers: int = 1
    positions: Mapping[int, Position] = {}  # by worker; one that is missing has not begun
    next_worker: int = 0  # whose batch is due
    wait: int | None = None  # Where a worker saves its own state, so many steps of others come before its next.

    def to_dict(self, order: dict[str, Any]) -> dict[str, Any]:
        """`order` is all that the order of the examples depends on."""
        positions = [
            {"worker": worker, **position.place._asdict()}
            | {name: getattr(position, name) for name in _COUNTS if getattr(position, name)}
            | ({"rest": array("i", position.rest).tolist()} if position.rest and not position.left else {})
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
                    **{name: int(entry.get(name, 0)) for name in _COUNTS},
                    rest=array("i", entry.get("rest", ())).tobytes(),
                )
                for entry in saved["positions"]
            }
            epoch, step, workers = int(saved["epoch"]), int(saved.get("step", 0)), int(saved["workers"])
            return cls(epoch, step, workers, positions, int(saved["next_worker"]), saved.get("wait"))
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError, OverflowError, AttributeError):
            raise UsageError("this is not a saved position; give what state_dict returned") from None
