"""The ranks as the loop sees them: who we are, the two process groups, and the step's one control message."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from config import Config
from errors import Stopped
from system import hardware, launcher
from system.failures import errors_end_all_ranks, flag_errors_printed_once, ranks_may_restart
from system.peers import Peers

# With what a script needs in order to start and to end its ranks.
__all__ = ["Ranks", "Peers", "errors_end_all_ranks", "flag_errors_printed_once", "ranks_may_restart"]


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    gradients: dist.ProcessGroup  # NCCL on GPUs
    control: dist.ProcessGroup  # always gloo
    peers: Peers
    link_speed: float = 0.0  # bytes a second that each rank sends in an all-reduce, where that was measured

    def subgroup(self, members: Sequence[int], cfg: Config) -> dist.ProcessGroup:
        """Make a group for some ranks' gradients. Every rank must make every group, in the same order."""
        backend = "nccl" if self.is_a_worker_with_nccl(members, cfg) else None
        group: dist.ProcessGroup = dist.new_group(list(members), cfg.collective_timeout, backend)
        return group

    def is_a_worker_with_nccl(self, members: Sequence[int], cfg: Config) -> bool:
        """Only gloo crosses the tunnel between PCs, but a worker of --local-steps has all its cards in one PC."""
        if not (launcher.tunnelled() and cfg.low_bandwidth and members[1:]):
            return False
        usable = hardware.describe(self.device)["own_gpu"] and dist.is_nccl_available() and cfg.backend != "gloo"
        pcs = self.peers.gather(self.peers.node if usable else None)
        return pcs[members[0]] is not None and len({pcs[rank] for rank in members}) == 1

    def start_alike(self, model: torch.nn.Module) -> None:
        """Give every rank the weights of rank 0. Frozen ones come from the same files anyway."""
        for p in model.parameters():
            if p.requires_grad and self.size > 1:  # gloo cannot take an Apple GPU's tensors, even alone
                dist.broadcast(p.detach(), group_src=0, group=self.gradients)

    def exchange(self, values: Sequence[float]) -> list[list[float]]:
        """For each of a few numbers, every rank's value. Raises Stopped on all ranks if any was asked to stop."""
        table = torch.zeros(len(values) + 1, self.size, dtype=torch.float64)
        table[:, self.rank] = torch.tensor([*values, self.peers.stop.is_set()], dtype=torch.float64)
        dist.all_reduce(table, group=self.control)
        *columns, stops = table.numpy().tolist()
        if any(stops):
            raise Stopped
        return columns
