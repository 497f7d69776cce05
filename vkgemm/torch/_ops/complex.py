"""The operators on complex64 that rotary embeddings need, as steps on the real and imaginary parts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vkgemm import Array, float32
from vkgemm._backend import defer
from vkgemm.torch._compat import Kernel, map_tree
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import as_array, empty_strided, is_ours
from vkgemm.torch._dispatch.shape_inference import on_meta

Pair = tuple[Array, Array]  # the real parts and the imaginary ones


def _result_of(op: Kernel, operands: Sequence[object], *args: object) -> Tensor:
    """A blank result of `op(*args)`, which PyTorch checks."""
    are_ours = all(is_ours(each) and each.dtype == torch.complex64 and not each.is_conj() for each in operands)
    devices = {each.device for each in operands if isinstance(each, Tensor)}
    require(are_ours and len(devices) == 1, "its operands are not all complex64, on one device")
    like = op(*map_tree(on_meta, args))
    assert isinstance(like, Tensor)
    return empty_strided(like.shape, like.stride(), like.dtype, devices.pop())


def turn_pairs(out: Pair, x: Pair, cos: Pair, sin: Pair) -> None:
    """A complex product, in float32. Each part of the result has a cosine and a sine of its own."""
    real, imaginary = (defer(each).astype(float32) for each in x)
    (real * cos[0] - imaginary * sin[0]).astype(out[0].dtype).call(out[0]).run()
    (imaginary * cos[1] + real * sin[1]).astype(out[1].dtype).call(out[1]).run()


def _multiply(x: Tensor, y: Tensor) -> Tensor:
    result = _result_of(torch.mul, (x, y), x, y)
    out, pairs, (cos, sin) = ((as_array(each.real), as_array(each.imag)) for each in (result, x, y))
    turn_pairs(out, pairs, (cos, cos), (sin, sin))
    return result


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int64)


def _cat(parts: list[Tensor], dim: int = 0) -> Tensor:
    result = _result_of(torch.cat, parts, parts, dim)
    torch.cat(list(map(_bits, parts)), dim, out=_bits(result))
    return result


def _index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    require(x.dtype == torch.complex64 and not x.is_conj(), "the indexed tensor is not complex64")
    bits: Tensor = torch.ops.aten.index.Tensor(_bits(x), indices)
    return bits.view(torch.complex64)


COMPLEX: dict[str, Kernel] = {"mul.Tensor": _multiply, "cat": _cat, "index.Tensor": _index}
