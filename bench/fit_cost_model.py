"""Fits the factors in vkgemm/_plan/matmul/cost.py to a GPU. Run it after a change to a kernel or its tiles.

python -m bench.fit_cost_model measure times.json    # on the GPU: times the plausible candidates, about a minute
python -m bench.fit_cost_model fit times.json        # anywhere, with SciPy: prints the factors and the time lost
"""

import argparse
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm._bench.pacing import WAKING_WARMUP_S
from vkgemm._core.caps import Caps
from vkgemm._engine.timing import measure
from vkgemm._plan.matmul import cost
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.matmul.choice import candidates, rejection
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.paths import PATHS, path_rejection
from vkgemm._plan.selection import restricted
from vkgemm._weights.samples import random_weights

BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 2048)
LAYERS = (
    *((format, 4096, 14336) for format in ("Q4_K", "Q6_K", "Q8_0", "F16")),
    *((format, n, 4096) for format in ("Q4_K", "F16") for n in (1024, 4096, 14336)),
    *(("Q8_0", n, 576) for n in (576, 1536, 49152)),
    ("Q4_K", 576, 1536),
)
PLAUSIBLE = 1.6  # times the best estimate on the same kernel
ROTATED_BYTES = 160e6

Timings = list[tuple[Problem, list[tuple[Candidate, float]]]]


def by_kernel(problem: Problem, caps: Caps) -> list[list[Candidate]]:
    groups = defaultdict(list)
    for path in PATHS:
        if not (path_rejection(path, caps) or rejection(problem, caps, path) or (path == "matvec" and problem.m > 4)):
            for candidate in candidates(problem, caps, path):
                groups[candidate.kernel].append(candidate)
    return list(groups.values())


def measure_layer(format: str, n: int, k: int, device: vg.Device) -> list[dict[str, Any]]:
    host = random_weights(format, (n, k))
    copies = [vg.asarray(host, device=device) for _ in range(min(int(ROTATED_BYTES // host.nbytes) + 2, 48))]
    x = vg.asarray(np.random.default_rng(0).standard_normal((max(BATCHES), k), np.float32), device=device)
    jobs = []
    for problem in (Problem(m, n, k, "F32", format) for m in BATCHES):
        for group in by_kernel(problem, device.caps):
            estimates = {candidate: cost.estimate_us(problem, device.caps, candidate) for candidate in group}
            jobs += [(problem, each) for each in group if estimates[each] < PLAUSIBLE * min(estimates.values())]

    def run(job: tuple[Problem, Candidate], i: int = 0) -> None:
        with restricted(candidate=job[1]):
            vg.linear(x[: job[0].m], copies[i % len(copies)])

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, jobs))  # compiles
    rows = []
    for index, job in enumerate(jobs):
        time = measure(device, partial(run, job), min_repeats=len(copies), warmup_s=0 if index else WAKING_WARMUP_S)
        rows.append({"problem": job[0], "candidate": repr(job[1]), "us": round(time, 2)})
    return rows


def read(path: Path) -> tuple[Caps, Timings]:
    record = json.loads(path.read_text())
    caps, times = (
        Caps.from_json(record["caps"]),
        {(Problem(*r["problem"]), r["candidate"]): r["us"] for r in record["rows"]},
    )
    timings = []
    for problem in dict.fromkeys(problem for problem, _ in times):
        for group in by_kernel(problem, caps):
            if timed := [(each, times[problem, repr(each)]) for each in group if (problem, repr(each)) in times]:
                timings.append((problem, timed))
    return caps, timings


def fit(kernel: str, caps: Caps, timings: Timings) -> None:
    from scipy.optimize import least_squares

    def errors(logs: Any) -> Any:
        cost.FACTORS[kernel] = cost.Factors(*np.exp(logs).tolist())
        parts = []
        for problem, timed in timings:
            times = np.array([time for _, time in timed])
            error = np.log([cost.estimate_us(problem, caps, candidate) for candidate, _ in timed] / times)
            # The order of the fastest candidates is what matters, so an error that they share counts for less.
            weights = (times.min() / times) ** 4
            parts.append(weights * (error - 0.6 * np.average(error, weights=weights)))
        return np.concatenate(parts)

    # No factor may vanish: what this GPU hides behind another limit, the next one will show.
    least = np.array([1, 1, *[0.3] * (len(cost.Factors._fields) - 2)])
    start = np.log(np.clip(cost.FACTORS[kernel], 1.01 * least, 99))
    errors(least_squares(errors, start, bounds=(np.log(least), np.log(100)), diff_step=1e-3, max_nfev=40).x)
    print(f'"{kernel}": Factors({", ".join(f"{value:.3g}" for value in cost.FACTORS[kernel])}),')
    losses = {
        problem: min(timed, key=lambda pair: cost.estimate_us(problem, caps, pair[0]))[1] / min(t for _, t in timed) - 1
        for problem, timed in timings
    }
    print(
        f"# its choices lose {np.mean(list(losses.values())):.1%} on average, and at worst {max(losses.values()):.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    if options.action == "measure":
        device = vg.default_device()
        rows = [row for layer in LAYERS for row in measure_layer(*layer, device)]
        options.file.write_text(json.dumps({"caps": device.caps.to_json(), "rows": rows}))
        return
    caps, timings = read(options.file)
    for kernel in cost.FACTORS:
        if own := [(problem, timed) for problem, timed in timings if cost.factors_key(problem, timed[0][0]) == kernel]:
            fit(kernel, caps, own)


if __name__ == "__main__":
    main()
