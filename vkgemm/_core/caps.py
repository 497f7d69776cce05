"""What a device can do, as plain data. Planning needs nothing else, so any GPU's choices can be tested anywhere."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from vkgemm._core.errors import UnsupportedError
from vkgemm._core.lanes import LaneOrder

FEATURES = ("coopmat2", "coopmat", "subgroup_ops", "float16")
LIMITS = ("max_allocation_size", "max_shared_memory", "max_workgroup_count", "max_memory")


class MatrixShape(NamedTuple):
    """A subgroup's matrix product or, with `invocations`, the granularity of a workgroup's."""

    m: int
    n: int
    k: int
    operands: str
    sums: str
    invocations: int = 0

    def divides(self, m: int, n: int, k: int) -> bool:
        return m % self.m == n % self.n == k % self.k == 0


@dataclass(frozen=True)
class Caps:
    """A device's features and limits."""

    name: str
    kind: str  # "discrete", "integrated", "virtual", "cpu" or "other"
    vendor: str
    driver: str  # its name and version, for people
    driver_id: str
    api_version: tuple[int, int]
    compute_units: int  # 0 where the driver does not say
    subgroup_size: int
    subgroup_sizes: tuple[int, ...]  # those that a pipeline can be pinned to
    full_subgroups: bool
    subgroup_ops: bool
    float16: bool
    fast_mixed_dot: bool  # accelerated int8 dot products of mixed sign, which tell RDNA3 from RDNA2
    matrix_shapes: tuple[MatrixShape, ...]
    workgroup_shapes: tuple[MatrixShape, ...]
    coopmat2_missing: tuple[str, ...]
    coopmat2_reserved_shared_memory: int
    coopmat2_max_dimension: int
    max_invocations: int
    max_workgroup_subgroups: int
    max_shared_memory: int
    max_workgroup_count: int  # on every axis
    max_allocation_size: int
    max_memory: int
    disabled: tuple[str, ...] = ()
    lane_orders: LaneOrder | None = None  # None where no direct kernel can use the device's order
    integer_dot: bool = False  # dot products of four packed bytes
    max_sparse_size: int = 0  # of one buffer that is bound to several allocations; 0 where there is no such thing
    failed_kernels: tuple[str, ...] = ()  # those that failed their first-use check
    fast_integer_dot: bool = False  # signed ones, in hardware
    float_controls: tuple[tuple[str, int], ...] = ()  # those that each kernel declares, with their widths
    slowness: tuple[tuple[str, float], ...] = ()  # how many times its estimate a kernel took, once it has been timed
    spill_memory: int = 0  # of the host, for arrays that find no room in `max_memory`

    @property
    def max_array_size(self) -> int:
        return max(self.max_allocation_size, self.max_sparse_size)

    @property
    def least_subgroup_size(self) -> int:
        """What a kernel can count on. A driver that pins no size may run fewer lanes than it reports."""
        return self.subgroup_size if self.subgroup_sizes else 4

    @property
    def max_threads(self) -> int:
        """The largest workgroup whose subgroups can be pinned."""
        if not self.subgroup_sizes:
            return self.max_invocations
        return min(self.max_invocations, self.max_workgroup_subgroups * self.subgroup_size)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Caps":
        fields: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in record.items()}
        fields.pop("max_storage_buffer_range", None)  # stored reports have it, but it bound no kernel
        for key in ("matrix_shapes", "workgroup_shapes"):
            fields[key] = tuple(MatrixShape(*shape) for shape in fields[key])
        for key in ("float_controls", "slowness"):
            fields[key] = tuple(map(tuple, fields.get(key, ())))
        if fields.get("lane_orders"):
            fields["lane_orders"] = LaneOrder.from_json(fields["lane_orders"])
        return cls(**fields)


def preferred_subgroup_size(default: int, pinnable: tuple[int, ...], vendor: str, has_matrices: bool) -> int:
    if vendor == "Intel" and pinnable:
        # Its lanes share a fixed number of registers, and its matrices are as wide as its narrowest subgroup.
        return min(pinnable) if has_matrices else min(max(pinnable), 16)
    return next((size for size in (32, 64) if size in pinnable), default)


def configured(caps: Caps, disable: Iterable[str], subgroup_size: int | None, limits: Mapping[str, int] | None) -> Caps:
    """`caps` as narrowed by the arguments of `Device`."""
    if not isinstance(disable, Iterable):
        raise TypeError(f"Device: disable must be a list of features from {', '.join(FEATURES)}, not {disable!r}")
    if not isinstance(limits, Mapping | None):
        raise TypeError(f"Device: limits must be a dict such as {{'max_memory': 1 << 30}}, not {limits!r}")
    disabled = (disable,) if isinstance(disable, str) else tuple(disable)
    for feature in disabled:
        if feature not in FEATURES:
            raise ValueError(f"Device: cannot disable {feature!r}; the features are {', '.join(FEATURES)}")
    changes: dict[str, Any] = {"disabled": tuple(feature for feature in FEATURES if feature in disabled)}
    changes |= {feature: False for feature in ("subgroup_ops", "float16") if feature in disabled}
    for limit, value in (limits or {}).items():
        if limit not in LIMITS:
            raise ValueError(f"Device: unknown limit {limit!r}; the limits are {', '.join(LIMITS)}")
        if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
            raise ValueError(f"Device: the limit {limit} must be a positive integer, not {value!r}")
        changes[limit] = min(int(value), getattr(caps, limit))
    if "max_memory" in changes:
        changes["spill_memory"] = 0
    if subgroup_size is not None:
        offered = caps.subgroup_sizes or (caps.subgroup_size,)
        if subgroup_size not in offered:
            raise UnsupportedError(f"{caps.name} offers subgroups of {offered}, not {subgroup_size!r}")
        changes["subgroup_size"] = int(subgroup_size)
    return dataclasses.replace(caps, **changes)
