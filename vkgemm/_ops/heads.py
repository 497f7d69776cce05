"""What models do to the heads of q and k before attention: a norm, and rope by their own cosines and sines."""

from typing import NamedTuple, cast

from numpy.typing import ArrayLike, DTypeLike

from vkgemm._engine.array import Array
from vkgemm._ops.call import Call, operation, require
from vkgemm._ops.rowwise import rms_norm
from vkgemm._plan.attention.step import StepOperands
from vkgemm._plan.checks import real_number, whole_number
from vkgemm._plan.rowwise.elementwise import LARGEST_EPS
from vkgemm._plan.rowwise.rotate import check_rotation, plan_rotate


@operation
def rotate(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    rotary_dim: int | None = None,
    norm: ArrayLike | None = None,
    norm_eps: float = 1e-5,
    out: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> Call:
    """`x * cos + concat([-second_half, first_half]) * sin`, on the first `rotary_dim` elements of each row of x.

    cos and sin broadcast to x's rows. They have an element for each that turns or, given `rotary_dim`, for each pair.
    First, `norm` replaces x by `rms_norm(x, norm, norm_eps)`.
    """
    require("rotate", x=x, cos=cos, sin=sin)
    turned = None if rotary_dim is None else whole_number("rotate", "rotary_dim", rotary_dim, 1, 1 << 31)
    eps = 0.0 if norm is None else real_number("rotate", "norm_eps", norm_eps, 0, LARGEST_EPS)
    return Call("rotate", plan_rotate, (x, cos, sin, norm), out, (turned, eps, out_dtype))


class HeadSteps(NamedTuple):
    """The arguments of `KVCache.attend` that say so."""

    cos: ArrayLike | None = None
    sin: ArrayLike | None = None
    rotary_dim: int | None = None
    q_norm: ArrayLike | None = None
    k_norm: ArrayLike | None = None
    eps: float = 1e-5

    @property
    def are_any(self) -> bool:
        return any(each is not None for each in (self.cos, self.q_norm, self.k_norm))

    def check(self, op: str) -> None:
        if (self.cos is None) != (self.sin is None) or (self.cos is None and self.rotary_dim is not None):
            raise ValueError(f"{op}: cos and sin go together, and rotary_dim needs both")
        if self.rotary_dim is not None:
            whole_number(op, "rotary_dim", self.rotary_dim, 1, 1 << 31)
        real_number(op, "norm_eps", self.eps, 0, LARGEST_EPS)

    def checked(self, op: str, given: StepOperands) -> int:
        """Gives the number of elements that turn."""
        for name, norm in (("q_norm", given.q_norm), ("k_norm", given.k_norm)):
            if norm and norm.shape != given.k_cache.shape[3:]:
                raise ValueError(f"{op}: {name} must have shape {given.k_cache.shape[3:]}, not {norm.shape}")
        return (
            check_rotation(op, given.q, given.cos, given.sin, None, self.rotary_dim) if given.cos and given.sin else 0
        )

    def on_queries(self, q: Array) -> Array:
        return self._applied(q, self.q_norm)

    def on_keys(self, k: Array) -> Array:
        return self._applied(k, self.k_norm)

    def _applied(self, x: Array, norm: ArrayLike | None) -> Array:
        if self.cos is not None and self.sin is not None:
            return cast(Array, rotate(x, self.cos, self.sin, rotary_dim=self.rotary_dim, norm=norm, norm_eps=self.eps))
        return x if norm is None else rms_norm(x, norm, self.eps)
