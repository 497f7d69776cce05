"""`AdamW(fused=True)`, and the unscaling of `GradScaler`."""

import itertools
from typing import Any

import torch

import vkgemm as vg
from vkgemm.torch._internals import Kernel
from vkgemm.torch._tensors import as_array


def _fused_adamw(*lists: list[Any], grad_scale: Any = None, found_inf: Any = None, **options: Any) -> None:
    params, grads, ms, vs, _, steps = lists
    if options["amsgrad"] or not all(each.is_floating_point() and not each.is_cpu for each in (*params, *steps)):
        raise NotImplementedError
    if found_inf is not None and found_inf.item():
        return
    numbers = {"lr": float(options["lr"]), "eps": options["eps"], "weight_decay": options["weight_decay"]}
    for seed, param, grad, m, v, step in zip(itertools.count(), params, grads, ms, vs, steps):
        if grad_scale is not None:
            grad.div_(grad_scale)
        kept = (param, -grad if options["maximize"] else grad, m, v)
        wide = [each.float() if each.dtype == torch.float16 else each for each in kept]  # the kernel takes no float16
        count = as_array(step.int()).reshape(1)
        vg.adamw_step(
            *map(as_array, wide), step=count, betas=(options["beta1"], options["beta2"]), seed=seed, **numbers
        )
        for place in (0, 2, 3):
            if wide[place] is not kept[place]:
                kept[place].copy_(wide[place])


def _unscale(grads: list[Any], found_inf: Any, factor: Any) -> None:
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.mul_(factor.reshape(()))


OPTIMIZERS: dict[str, Kernel] = {
    "_fused_adamw_": _fused_adamw,
    "_fused_adamw_.tensor_lr": _fused_adamw,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
