"""What each of two processes under torchrun does, on two logical devices. The CPU, alone, is the oracle."""

import copy
import datetime
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing import assert_close

import vkgemm.torch
from tests.support.checkpoints import assert_same_logits, random_ids
from vkgemm._engine.discovery import devices

RANK = int(os.environ["RANK"])


def collectives():
    both = torch.arange(16.0).reshape(2, 4, 2)
    mine = both[RANK].to("vk")

    def after(call, target, *others, **options):
        call(target, *others, **options)
        return torch.stack(target).cpu() if isinstance(target, list) else target.cpu()

    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        assert_close(after(dist.all_reduce, mine.to(dtype, copy=True)), both.sum(0).to(dtype))
    assert_close(after(dist.all_reduce, mine.clone()[:, 0], dist.ReduceOp.MAX), both[1, :, 0])
    assert_close(after(dist.broadcast, mine.clone(), 1), both[1])
    assert_close(after(dist.all_gather, [mine.clone(), mine.clone()], mine), both)
    assert_close(after(dist.all_gather_into_tensor, mine.new_empty(8, 2), mine), both.flatten(0, 1))
    assert_close(after(dist.reduce_scatter_tensor, mine.new_empty(2, 2), mine), both.sum(0).chunk(2)[RANK])
    assert_close(after(dist.all_to_all_single, mine.clone(), mine), both.chunk(2, 1)[RANK].flatten(0, 1))
    assert_close(after(dist.scatter, mine[0].clone(), [*mine[2:]] if RANK else None, 1), both[1, 2 + RANK])
    theirs = torch.empty_like(mine)
    for each in (dist.irecv(theirs, 1 - RANK), dist.isend(mine, 1 - RANK)):
        each.wait()
    assert_close(theirs.cpu(), both[1 - RANK])
    names = [None, None]
    dist.all_gather_object(names, RANK)
    assert names == [0, 1]
    dist.barrier()


def receives():
    """Neither kind waits as it starts, and each says who sent."""
    mine, theirs = torch.full((3,), RANK + 1.0, device="vk"), torch.zeros(3, device="vk")
    work = dist.irecv(theirs)  # both ranks receive first, so this must not block
    dist.send(mine, 1 - RANK)
    work.wait()
    assert theirs.tolist() == [2.0 - RANK] * 3
    if RANK:
        assert (dist.recv(theirs), theirs.tolist()) == (0, [7.0] * 3)
    else:
        dist.send(mine + 6, 1)
    swap = [dist.P2POp(dist.irecv, theirs, 1 - RANK), dist.P2POp(dist.isend, mine * 2, 1 - RANK)]
    for each in dist.batch_isend_irecv(swap):
        each.wait()
    assert theirs.tolist() == [4.0 - 2 * RANK] * 3


def silence():
    """A receive that times out raises, and leaves its tensor alone."""
    x = torch.ones(1, device="vk")
    for source in (1, None):
        brief = dist.new_group(timeout=datetime.timedelta(seconds=1))
        if not RANK:
            with pytest.raises(RuntimeError, match="Timed out"):
                dist.recv(x, source, brief)
        dist.barrier()
    assert x.item() == 1


def data_parallel():
    torch.manual_seed(0)
    cpu, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)), torch.randn(3, 2, 4, 8)
    for options in ({}, {"gradient_as_bucket_view": True, "device_ids": [RANK]}):
        ours = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(cpu).to(f"vk:{RANK}"), **options)
        for batch in x:  # the buckets are built again after the first
            for model, given in ((cpu, batch), (ours, batch[RANK].to("vk"))):
                model.zero_grad()
                model(given).square().mean().backward()
            assert_close([each.grad.cpu() for each in ours.parameters()], [each.grad for each in cpu.parameters()])


def tensor_parallel(folder):
    kind, ids = transformers.AutoModelForCausalLM, random_ids(1, 6)
    sharing = transformers.DistributedConfig(tp_plan="auto")
    cpu, ours = (
        kind.from_pretrained(folder),
        kind.from_pretrained(folder, distributed_config=sharing, use_kernels=False),
    )
    assert ours.model.layers[0].mlp.up_proj.weight.to_local().shape == (48, 64)
    found, expected = ours(ids.to("vk"), labels=ids.to("vk")), cpu(ids, labels=ids)
    assert_same_logits(found.logits, expected.logits)
    for each in (found, expected):
        each.loss.backward()
    ours, cpu = (each.model.layers[0].mlp.up_proj.weight.grad for each in (ours, cpu))
    assert_close(ours.full_tensor().cpu(), cpu, atol=2e-3 * cpu.abs().max().item(), rtol=0)


def death():
    """The other rank must get an error, whether this one hangs or exits."""
    brief, x = dist.new_group(timeout=datetime.timedelta(seconds=1)), torch.ones(1, device="vk")
    if RANK:
        time.sleep(3)
        os._exit(0)
    with pytest.raises(RuntimeError, match="Timed out"):
        dist.all_reduce(x, group=brief)
    with pytest.raises(RuntimeError, match=r"(closed|reset) by peer"):
        dist.all_reduce(x)
    assert x.item() == 1


if __name__ == "__main__":
    vkgemm.torch._device.devices._further_selectors = lambda: [
        next(each.index for each in devices() if not each.problem)
    ]
    torch.vk.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("vkgemm")
    collectives()
    receives()
    silence()
    data_parallel()
    tensor_parallel(sys.argv[1])
    assert not vkgemm.torch.fallbacks()
    death()
    print("all is well", flush=True)
    os._exit(0)
