"""Coordinates the processes that `torchrun` starts. In a single process every collective operation is a no-op."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

# Ranks synchronize only between scenes, which can take days on a CPU. A closed socket reveals a dead rank at once.
PROCESS_GROUP_TIMEOUT = timedelta(days=14)


@dataclass(frozen=True)
class Ranks:
    """This process's rank (`index`) and the world size (`count`)."""

    index: int = 0
    count: int = 1
    supports_cuda_graphs: bool = True
    """False if Gloo reduces the ranks' CUDA tensors. It copies them through host memory, which cannot be captured."""

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0."""
        return self.index == 0

    def shard_contiguous[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's contiguous slice of `items`."""
        return items[len(items) * self.index // self.count : len(items) * (self.index + 1) // self.count]

    def shard_round_robin[Item](self, items: Sequence[Item]) -> Sequence[Item] | None:
        """Return every `count`-th of `items`, or None if there are under two per rank, so ranks should split each."""
        return items[self.index :: self.count] if self.count == 1 or len(items) >= 2 * self.count else None

    def all_reduce_max(self, value: float) -> float:
        """Block until every rank has called this method, and return the maximum of their `value`."""
        if self.count == 1:
            return value
        import torch

        tensor = torch.tensor(value, dtype=torch.float64)
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
        return float(tensor)

    def all_reduce_and(self, value: bool) -> bool:
        """Block until every rank has called this method, and return whether `value` is true on all of them."""
        return not self.all_reduce_max(not value)

    def barrier(self) -> None:
        """Block until every rank has called this method."""
        self.all_reduce_max(0)


SINGLE_PROCESS = Ranks()


def get_local_rank() -> int:
    """Return this process's rank on its node, which is 0 without `torchrun`."""
    return int(os.environ.get("LOCAL_RANK", 0))


def is_under_torchrun() -> bool:
    """Return whether `torchrun` started this process."""
    # Cluster schedulers export WORLD_SIZE and RANK to unrelated programs too; only torchrun sets the run's id.
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_main_process() -> bool:
    """Return whether this process is rank 0 or runs without `torchrun`. It needs no process group."""
    return not is_under_torchrun() or os.environ["RANK"] == "0"


@contextmanager
def init_process_group() -> Iterator[Ranks]:
    """Yield this process's `Ranks`. Under `torchrun`, join the default process group for the duration."""
    if not is_under_torchrun():
        yield SINGLE_PROCESS
        return
    import torch
    from torch import distributed

    # Builds for Windows have no NCCL.
    uses_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    distributed.init_process_group("cpu:gloo,cuda:nccl" if uses_nccl else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
    try:
        count = distributed.get_world_size()
        yield Ranks(distributed.get_rank(), count, uses_nccl or count == 1)
    finally:
        distributed.destroy_process_group()
