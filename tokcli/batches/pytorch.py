"""What PyTorch can tell, if the program has imported it. tokcli never does."""

import sys


def register_dataset(kind: type) -> None:
    """A DataLoader iterates over a dataset only if it counts as an IterableDataset."""
    if data := sys.modules.get("torch.utils.data"):
        data.IterableDataset.register(kind)


def worker() -> tuple[int, int] | None:
    """This DataLoader worker's number, and how many there are."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data else None
    return (info.id, info.num_workers) if info else None


def rank() -> tuple[int, int]:
    """This process's rank, and the size of its world."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def is_under_accelerate() -> bool:
    """Tell whether the program has made an Accelerator, which divides any DataLoader that it prepares among
    the ranks.
    """
    state = sys.modules.get("accelerate.state")
    return bool(state and state.is_initialized())
