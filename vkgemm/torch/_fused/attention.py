"""`scaled_dot_product_attention`, as a pair of operators of our own that autograd and the compiler see whole."""

from typing import Any

import torch

import vkgemm as vg
from vkgemm.torch._compat import allows_fused_attention
from vkgemm.torch._device.tensors import are_computable_together, as_array, as_tensor
from vkgemm.torch._dispatch.dispatch_cache import needs_no_record, run_shortcut
from vkgemm.torch._dispatch.runners import operand_of
from vkgemm.torch._fused.operator import define

MOST_HEAD_SIZE = 256  # which every device's shared memory holds


def _options(mask: Any, is_causal: bool, scale: float | None, is_exact: bool) -> dict[str, Any]:
    causal = "upper_left" if is_causal else False
    return {"mask": operand_of(mask), "causal": causal, "scale": scale, "path": "plain" if is_exact else None}


def _blank(x: Any, size: int) -> Any:
    """Tokens come before heads in memory, as the layers on either side want them."""
    return x.new_empty(x.shape[0], x.shape[2], x.shape[1], size).transpose(1, 2)


def _blank_results(q: Any, k: Any, v: Any, *_: Any) -> tuple[Any, Any]:
    return _blank(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


def _forward(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, Any]:
    out = _blank(q, v.shape[3])
    _, lse = vg.attention(*operand_of((q, k, v)), return_lse=True, out=as_array(out), **_options(*options))
    return out, as_tensor(lse)


def _backward(dy: Any, out: Any, lse: Any, q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, ...]:
    chosen = _options(*options)
    del chosen["path"]  # its products of float32 are exact on any path
    gradients = vg.attention_backward(*operand_of((dy, q, k, v, out, lse)), **chosen)
    return tuple(as_tensor(each).transpose(1, 2).contiguous().transpose(1, 2) for each in gradients)


_attend = define(
    "attention",
    "Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale, bool is_exact",
    _forward,
    _blank_results,
    _backward,
    lambda q, k, v, *_: [_blank(each, each.shape[3]) for each in (q, k, v)],
)


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """NotImplemented for what the kernel does not take, and for mistakes, which PyTorch then names."""
    if dropout_p or not allows_fused_attention():
        return NotImplemented
    # `set_float32_matmul_precision` sets this too, but its own getter raises once this has been set directly.
    is_exact = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    args = (enable_gqa, q, k, v, mask, is_causal, scale, is_exact)
    return run_shortcut(_checked, *args) if needs_no_record(q, k, v, mask) else _checked(*args)


def _checked(enable_gqa: bool, q: Any, k: Any, v: Any, mask: Any, is_causal: bool, *options: Any) -> Any:
    if not (are_computable_together(q, k, v, mask) and _fit(q, k, v, enable_gqa)):
        return NotImplemented
    if mask is not None and (is_causal or not _is_plain_mask(mask, q, k)):
        return NotImplemented
    return _attend(q, k, v, mask, is_causal, *options)[0]


def _fit(q: Any, k: Any, v: Any, enable_gqa: bool) -> bool:
    if not (q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        return False
    if not (q.numel() and k.numel() and v.numel()) or max(q.shape[3], v.shape[3]) > MOST_HEAD_SIZE:
        return False
    has_groups = q.shape[1] == k.shape[1] or (enable_gqa and q.shape[1] % k.shape[1] == 0)
    return bool(has_groups and q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3] and k.shape[:3] == v.shape[:3])


def _is_plain_mask(mask: Any, q: Any, k: Any) -> bool:
    if (mask.requires_grad and torch.is_grad_enabled()) or mask.dtype not in (torch.bool, torch.float32, q.dtype):
        return False
    sizes = zip(reversed(mask.shape), (k.shape[2], *reversed(q.shape[:3])), strict=False)
    return 2 <= mask.ndim <= 4 and all(size == wanted or size == 1 for size, wanted in sizes)
