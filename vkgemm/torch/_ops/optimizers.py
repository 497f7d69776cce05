"""`AdamW(fused=True)`, and the unscaling of `GradScaler`."""

from typing import Any

import torch

import vkgemm as vg
from vkgemm.torch._compat import Kernel
from vkgemm.torch._device.tensors import as_array
from vkgemm.torch._dispatch.dispatch_cache import run_shortcut


def _fused_adamw(*lists: list[Any], grad_scale: Any = None, found_inf: Any = None, **options: Any) -> None:
    params, grads, ms, vs, _, steps = lists
    if options.pop("amsgrad") or not all(each.is_floating_point() and not each.is_cpu for each in (*params, *steps)):
        raise NotImplementedError
    if params and not (found_inf is not None and found_inf.item()):
        # On the device, so that a schedule's steps all share one shortcut.
        lr = options.pop("lr")
        rate = lr if torch.is_tensor(lr) else torch.tensor(lr, device="cpu", dtype=torch.float32)
        run_shortcut(
            _update, params, grads, ms, vs, steps, rate.to(params[0].device, torch.float32), grad_scale, **options
        )


def _update(*lists: Any, beta1: float, beta2: float, maximize: bool, **numbers: Any) -> None:
    *tensors, rate, grad_scale = lists
    for seed, (param, grad, m, v, step) in enumerate(zip(*tensors, strict=True)):
        if grad_scale is not None:
            grad.div_(grad_scale)
        kept = (param, -grad if maximize else grad, m, v)
        wide = [each.float() if each.dtype == torch.float16 else each for each in kept]  # the kernel takes no float16
        count, arrays = as_array(step.int()), map(as_array, wide)
        vg.adamw_step(*arrays, step=count, lr=as_array(rate), betas=(beta1, beta2), seed=seed, **numbers)
        for place in (0, 2, 3):
            if wide[place] is not kept[place]:
                kept[place].copy_(wide[place])


def _add_to_each(tensors: list[Any], number: Any) -> None:
    """As an optimizer counts a step for each parameter, which would be an operator each."""
    run_shortcut(_add_in_turn, tensors, number)
    torch.autograd.graph.increment_version(tensors)  # which a shortcut leaves out


def _add_in_turn(tensors: list[Any], number: Any) -> None:
    for each in tensors:
        each.add_(number)


def _unscale(grads: list[Any], found_inf: Any, factor: Any) -> None:
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.mul_(factor.reshape(()))


OPTIMIZERS: dict[str, Kernel] = {
    "_fused_adamw_": _fused_adamw,
    "_fused_adamw_.tensor_lr": _fused_adamw,
    "_foreach_add_.Scalar": _add_to_each,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
