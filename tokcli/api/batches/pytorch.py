"""What PyTorch and Accelerate tell of this process, if the program has imported them. tokcli never does."""

import os
import sys
from multiprocessing import context, sharedctypes
from typing import Any

from tokcli.core.errors import UsageError


def register_dataset(kind: type) -> None:
    """A DataLoader iterates over a dataset only if it counts as an IterableDataset."""
    if data := sys.modules.get("torch.utils.data"):
        data.IterableDataset.register(kind)


def worker() -> tuple[int, int] | None:
    """Return this DataLoader worker's number, and how many there are."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data else None
    return (info.id, info.num_workers) if info else None


def rank() -> tuple[int, int] | None:
    """Return this process's rank, and the size of its world."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def refuse_prepared(dataset: object) -> None:
    """A loader that Accelerate has prepared would deal the batches out again, set their epoch, and read ahead."""
    state = sys.modules.get("accelerate.state")
    loader = state.GradientState().active_dataloader if state else None
    if (
        loader is not None
        and hasattr(loader, "iteration")
        and getattr(loader.dataset, "dataset", loader.dataset) is dataset
    ):
        loader.end()
        raise UsageError(
            "these batches take their own turns among the ranks, which accelerator.prepare would upset; leave their "
            "DataLoader out of it, and under transformers' Trainer return that loader from get_train_dataloader"
        )


class Notice:
    """Numbers that a process shares with its DataLoader's workers, which each have a copy of all else."""

    EPOCH, EPOCHS_SET, CHANGES, HAS_RUN = range(4)

    def __init__(self, numbers: Any = (0, 0, 0, 0)) -> None:
        self._owner = os.getpid()
        self._numbers = sharedctypes.RawArray("q", numbers) if isinstance(numbers, tuple) else numbers

    def __getitem__(self, name: int) -> int:
        return int(self._numbers[name])

    def __setitem__(self, name: int, value: int) -> None:
        if self._owner != os.getpid() and not worker():  # This is a forked rank, which has workers of its own.
            self._owner, self._numbers = os.getpid(), sharedctypes.RawArray("q", tuple(self._numbers))
        self._numbers[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        """Memory can be shared only with a process that is being started."""
        return (
            (_adopted, (self._numbers, self._owner))
            if context.get_spawning_popen()
            else (Notice, (tuple(self._numbers),))
        )


def _adopted(numbers: Any, owner: int) -> Notice:
    notice = Notice(numbers)
    notice._owner = owner
    return notice
