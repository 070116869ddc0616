"""A process group on which one process plays any rank of any job, and which notes each collective.

torch's fake group leaves the results of some collectives undefined. Here, the peer at place `i` of a group sends what
this rank sends, times `i + 1`. So each result is the same in every run, and depends on the collective that made it.
"""

import contextlib

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

issued = []  # each collective, with the ranks of its group and the shape of what was sent


def _done():
    future = torch.futures.Future()
    future.set_result(None)
    return _create_work_from_future(future)


class PlayedGroup(dist.ProcessGroup):
    def __init__(self, rank, size):
        super().__init__(rank, size)
        self.place, self.count = rank, size

    def size(self):
        return self.count

    def getBackendName(self):
        return "played"

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def _from_each_peer(self, collective, sent):
        issued.append((collective, dist.get_process_group_ranks(self), tuple(sent.shape)))
        return torch.stack([sent.detach() * (place + 1) for place in range(self.count)])

    def allreduce(self, tensors, options=None):
        for tensor in tensors:
            tensor.detach().copy_(self._from_each_peer(f"all_reduce {options.reduceOp.op}", tensor).sum(0))
        return _done()

    def all_gather_single(self, output, sent, options=None):
        output.detach().copy_(self._from_each_peer("all_gather", sent).reshape(output.shape))
        return _done()

    def reduce_scatter_single(self, output, sent, options=None):
        total = self._from_each_peer(f"reduce_scatter {options.reduceOp.op}", sent).sum(0)
        output.detach().copy_(total.reshape(self.count, *output.shape)[self.place])
        return _done()

    def all_gather_single_coalesced(self, outputs, inputs, options=None):
        return [self.all_gather_single(*pair, options) for pair in zip(outputs, inputs, strict=True)][-1]

    def reduce_scatter_single_coalesced(self, outputs, inputs, options=None):
        return [self.reduce_scatter_single(*pair, options) for pair in zip(outputs, inputs, strict=True)][-1]

    # As torch 2.11 names them.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced


dist.Backend.register_backend("played", lambda store, rank, size, timeout: PlayedGroup(rank, size), devices=["cpu"])


@contextlib.contextmanager
def playing(rank, world_size):
    """Be that rank of a new job."""
    dist.init_process_group("played", store=dist.HashStore(), rank=rank, world_size=world_size)
    issued.clear()
    try:
        yield
    finally:
        dist.destroy_process_group()
