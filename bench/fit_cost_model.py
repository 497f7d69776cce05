"""Fits the factors by which the planner chooses among kernels, and reports what its choices lose.

python -m bench.fit_cost_model            # anywhere: fits the recorded times, and rewrites the factors
python -m bench.fit_cost_model measure    # on the GPU, after a change to a kernel or its tiles: records them anew
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from bench import candidate_times
from bench.candidate_times import Case, by_kernel, family_of
from vkgemm._core.caps import Caps
from vkgemm._plan import factors
from vkgemm._plan.attention import cost as attention_cost
from vkgemm._plan.attention.choice import ATTENTION
from vkgemm._plan.factors import SHARED, Factors
from vkgemm._plan.matmul import cost as product_cost
from vkgemm._plan.matmul.choice import PRODUCTS
from vkgemm._plan.selection import Family

TIMES = Path(__file__).with_name("results") / "h100-candidates.json"
FACTORS = Path(factors.__file__).with_suffix(".json")
WITHIN_KERNEL = 10.0  # what a wrong order costs, beside a wrong estimate
MARGIN = 0.01  # by which the winner's estimate should be the best

Table = dict[str, Factors]


class Model(NamedTuple):
    """The priors name the factors: those that all kernels share, and those that each has for itself."""

    family: Family
    cost: ModuleType
    shared_priors: Factors
    kernel_priors: Factors
    # Towards the priors. A factor that the data cannot tell stays there, and so keeps its meaning on another GPU.
    pull: float
    among_kernels: float  # as WITHIN_KERNEL, for the choice that a call really gets


MODELS = {
    "products": Model(
        PRODUCTS,
        product_cost,
        {"cache": 0.5, "operand_read": 2, "finish": 20, "own_rows": 10, "start": 0.5, "tail": 1}
        | {"narrowing": 3, "summing": 2.5, "layer": 0.1},
        {"memory": 1.15, "product": 1, "decode": 1.5, "wait": 0.7, "starved": 3},
        pull=0.3,
        among_kernels=600,
    ),
    "attention": Model(
        ATTENTION,
        attention_cost,
        {"memory": 1.05, "cache": 1, "operand_read": 0.5, "rescale": 1.5, "merging": 3, "partials": 1},
        {"product": 1.3, "score": 5, "decode": 7, "wait": 1, "start": 2, "starved": 2},
        pull=0.6,  # it has far fewer problems
        among_kernels=200,
    ),
}


class Samples:
    """One family's timed candidates, as arrays."""

    def __init__(self, model: Model, caps: Caps, cases: list[Case]) -> None:
        timed = [
            (number, case, candidate)
            for number, case in enumerate(cases)
            if family_of(case.problem) is model.family
            for group in by_kernel(case.problem, caps).values()
            for candidate in group
            if repr(candidate) in case.times
        ]
        self._cost = model.cost
        self.times = np.array([case.times[repr(candidate)] for _, case, candidate in timed])
        self.is_held_out = np.array([case.is_held_out for _, case, _ in timed])
        self.problems = np.unique([number for number, *_ in timed], return_inverse=True)[1]
        self.kernels = np.unique([f"{number} {each.kernel}" for number, _, each in timed], return_inverse=True)[1]
        classes = [f"{number} {each.path * each.path.startswith('coopmat')}" for number, _, each in timed]
        self.classes = np.unique(classes, return_inverse=True)[1]  # what a GPU with only that much could choose from
        rows = [model.cost.factors_row(case.problem, candidate) for _, case, candidate in timed]
        self.rows, self._row_numbers = np.unique(rows, return_inverse=True)
        terms = [model.cost.terms_of(case.problem, caps, candidate) for _, case, candidate in timed]
        self._terms = model.cost.Terms(*np.array(terms, float).T)

    def estimates(self, table: Table) -> NDArray[Any]:
        own = {name: np.array([table[row][name] for row in self.rows]) for name in table[self.rows[0]]}
        each = {name: values[self._row_numbers] for name, values in own.items()}
        return np.asarray(self._cost.time_of(self._terms, {**table[SHARED], **each}))

    def winners(self, groups: NDArray[Any]) -> NDArray[Any]:
        """For each candidate, the fastest of its group."""
        return np.asarray(_least(self.times, groups)[groups])

    def nearness(self, groups: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.times[self.winners(groups)] / self.times)

    def losses(self, table: Table, groups: NDArray[Any], is_held_out: bool) -> NDArray[Any]:
        """For each group, how much longer than its fastest the candidate with the best estimate takes."""
        chosen = _least(self.estimates(table), groups)
        return np.asarray(1 / self.nearness(groups)[chosen[self.is_held_out[chosen] == is_held_out]] - 1)


def _least(values: NDArray[Any], groups: NDArray[Any]) -> NDArray[Any]:
    """Where each group has its least value."""
    order = np.lexsort((values, groups))
    return np.asarray(order[np.unique(groups[order], return_index=True)[1]])


def fit(model: Model, samples: Samples) -> Table:
    from scipy.optimize import least_squares

    priors = {SHARED: model.shared_priors} | dict.fromkeys(samples.rows.tolist(), model.kernel_priors)

    def table_of(logs: NDArray[Any]) -> Table:
        changes = iter(np.exp(logs).tolist())
        return {row: {name: prior * next(changes) for name, prior in each.items()} for row, each in priors.items()}

    fitted, weights = ~samples.is_held_out, samples.nearness(samples.kernels) ** 4
    contests = [
        (samples.kernels, WITHIN_KERNEL),
        (samples.classes, WITHIN_KERNEL),
        (samples.problems, model.among_kernels),
    ]
    contests_won = [
        (samples.winners(groups), np.sqrt(stake * (1 - samples.nearness(groups)))) for groups, stake in contests
    ]

    def residuals(logs: NDArray[Any]) -> NDArray[Any]:
        """The faster candidates' errors, and what each candidate would lose if it came before the winner."""
        estimates = np.log(samples.estimates(table_of(logs)))
        parts = [model.pull * logs, (weights * (estimates - np.log(samples.times)))[fitted] / 3]
        for winners, stakes in contests_won:
            parts.append((stakes * MARGIN * np.logaddexp(0, (estimates[winners] - estimates) / MARGIN + 1))[fitted])
        return np.concatenate(parts)

    found = least_squares(residuals, np.zeros(sum(map(len, priors.values()))), loss="soft_l1", f_scale=0.1, max_nfev=30)
    return {
        row: {name: float(f"{value:.3g}") for name, value in each.items()} for row, each in table_of(found.x).items()
    }


def loss_lines(name: str, samples: Samples, table: Table) -> Iterator[str]:
    yield f"{name}: {sum(map(len, table.values()))} factors. Beside the fastest candidate, the planner's choice takes"
    for among, groups in (("among all kernels", samples.problems), ("within one kernel", samples.kernels)):
        for shapes, is_held_out in (("fitted", False), ("held-out", True)):
            losses = samples.losses(table, groups, is_held_out)
            yield f"  {losses.mean():5.1%} longer, and {losses.max():4.0%} at worst, {among}, on {shapes} shapes"


def write_factors(tables: dict[str, Table], path: Path) -> None:
    def lines(table: Table) -> str:
        return ",\n".join(f"  {json.dumps(row)}: {json.dumps(each)}" for row, each in table.items())

    path.write_text(
        "{\n" + ",\n".join(f' "{name}": {{\n{lines(table)}\n }}' for name, table in tables.items()) + "\n}\n"
    )


def measure(path: Path, kernels: str) -> None:
    device, cases = vg.default_device(), dict[object, Case]()
    earlier = candidate_times.read(path)[1] if path.exists() else []
    cases |= {case.problem: case for case in earlier}
    for some in candidate_times.measure_all(device, kernels, earlier):
        cases |= {case.problem: case for case in some}
        candidate_times.write(path, device.caps, list(cases.values()))  # so that a run cut short keeps what it has


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", nargs="?", choices=("fit", "measure"), default="fit")
    parser.add_argument("file", nargs="?", type=Path, default=TIMES, help="the times (default: the H100's)")
    parser.add_argument("--kernels", default="", metavar="REGEX", help="measure only these; the rest keep their times")
    parser.add_argument("--out", type=Path, default=FACTORS, help="for the factors (default: the package's own)")
    options = parser.parse_args(argv)
    if options.action == "measure":
        measure(options.file, options.kernels)
        return
    caps, cases = candidate_times.read(options.file)
    tables = {}
    for name, model in MODELS.items():
        samples = Samples(model, caps, cases)
        tables[name] = fit(model, samples)
        print("\n".join(loss_lines(name, samples, tables[name])))
    write_factors(tables, options.out)


if __name__ == "__main__":
    main()
