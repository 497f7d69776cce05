"""`AdamW(fused=True)`, and the unscaling of `GradScaler`."""

import math

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm.torch._compat import Kernel
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import as_array
from vkgemm.torch._dispatch.dispatch_cache import run_cached

MOST_DECAY = 1e19  # of `adamw_step`


def _fused_adamw(
    *lists: list[Tensor],
    lr: Tensor | float,
    amsgrad: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    **options: float,
) -> None:
    params, grads, ms, vs, _, steps = lists
    require(not amsgrad, "the device has no kernel for amsgrad")
    require(all(each.is_floating_point() and not each.is_cpu for each in (*params, *steps)), "it needs floats on vk")
    limits = {"beta1": 1, "beta2": 1, "eps": math.inf, "weight_decay": MOST_DECAY}
    require(all(0 <= options[name] < limit for name, limit in limits.items()), "an option is out of the usual range")
    if params and not (found_inf is not None and found_inf.item()):
        # On the device, so that a schedule's steps all share one entry of the dispatch cache.
        rate = lr if isinstance(lr, Tensor) else torch.tensor(lr, device="cpu", dtype=torch.float32)
        rate = rate.to(params[0].device, torch.float32)
        run_cached(_update, rate, grad_scale, params, grads, ms, vs, steps, **options)


def _update(
    rate: Tensor,
    grad_scale: Tensor | None,
    *lists: list[Tensor],
    beta1: float,
    beta2: float,
    maximize: bool,
    eps: float,
    weight_decay: float,
) -> None:
    for seed, (param, grad, m, v, step) in enumerate(zip(*lists, strict=True)):
        if grad_scale is not None:
            grad.div_(grad_scale)
        kept = (param, -grad if maximize else grad, m, v)
        wide = [each.float() if each.dtype == torch.float16 else each for each in kept]  # the kernel takes no float16
        count, lr, betas = as_array(step.int()), as_array(rate), (beta1, beta2)
        p, g, first, second = map(as_array, wide)
        vg.adamw_step(
            p, g, first, second, step=count, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, seed=seed
        )
        for place in (0, 2, 3):
            if wide[place] is not kept[place]:
                kept[place].copy_(wide[place])


def _add_to_each(tensors: list[Tensor], number: float) -> None:
    """As an optimizer counts a step for each parameter, which would be an operator each."""
    run_cached(_add_in_turn, tensors, number)
    torch.autograd.graph.increment_version(tensors)  # which a cached call leaves out


def _add_in_turn(tensors: list[Tensor], number: float) -> None:
    for each in tensors:
        each.add_(number)


def _unscale(grads: list[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.mul_(factor.reshape(()))


OPTIMIZERS: dict[str, Kernel] = {
    "_fused_adamw_": _fused_adamw,
    "_fused_adamw_.tensor_lr": _fused_adamw,
    "_foreach_add_.Scalar": _add_to_each,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
