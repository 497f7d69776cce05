"""Damages a small GGUF file, and uses what loads. A long run: `python -m tests.weights.gguf_mutants 30000`."""

import random
import struct
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np

import vkgemm as vg
from tests.support.gguf_files import text, write
from vkgemm._weights.samples import random_weights

MOST_CPU_S = 5
MOST_HOST_BYTES, MOST_DEVICE_BYTES = 768 << 20, 256 << 20
TENSORS = {"q4": ("Q4_0", (8, 64)), "q8": ("Q8_0", (2, 256)), "half": ("F16", (8, 64))}
BYTES = [0, 1, 8, 9, 0x7C, 0x7F, 0x80, 0xFF]
SIZES = [0, 0, 0, 1, 32, 256, 1 << 20, 1 << 27, 1 << 31, 1 << 32, 1 << 40, 1 << 63, (1 << 64) - 1]
CALLS = ("load_gguf", "dequantize", "asarray", "linear")


def original(folder):
    def configure(writer):
        writer.add_custom_alignment(16)
        writer.add_array("tokens", ["a", "bc"])

    tensors = {name: random_weights(*spec) for name, spec in TENSORS.items()}
    return write(folder / "original.gguf", tensors, configure).read_bytes()


def mutant(source, rng, type_ids):
    data = bytearray(source)
    entries = [source.index(text(name.encode())) + len(text(name.encode())) for name in TENSORS]
    header_end = entries[-1] + 32
    for _ in range(rng.randint(1, 3)):
        shape = rng.choice(entries) + 4
        match rng.choice(["header", "header", "data", "data", "size", "shape", "format"]):
            case "header":
                data[rng.randrange(header_end)] = rng.choice([*BYTES, rng.randrange(256)])
            case "data":
                for _ in range(8):
                    data[rng.randrange(header_end, len(data))] = rng.choice([*BYTES, rng.randrange(256)])
            case "size":
                struct.pack_into("<Q", data, rng.randrange(header_end), rng.choice(SIZES))
            # Blind damage to these two seldom leaves a file that loads.
            case "shape":
                struct.pack_into("<2Q", data, shape, rng.choice(SIZES), rng.choice(SIZES))
            case "format":
                struct.pack_into("<I", data, shape + 16, rng.choice(type_ids))
    if rng.random() < 0.05:
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 16, len(data)])] = rng.randbytes(rng.randrange(3))
    return data


def refusal(error):
    message = str(error)
    assert message.isprintable()
    assert isinstance(error, vg.VkgemmError) or message.startswith(CALLS), repr(error)
    return f"refused by {type(error).__name__ if isinstance(error, vg.VkgemmError) else message.partition(':')[0]}"


def multiply(tensor, device):
    decoded = vg.dequantize(tensor) if isinstance(tensor, vg.Quantized) else tensor
    w = vg.asarray(tensor, device=device)
    x = vg.add(vg.zeros((1, *w.shape[-1:]), device=device), 1)
    y = vg.linear(x, w).numpy()
    assert y.shape == (1, len(decoded))
    if not decoded.size:
        assert not y.any()
        return "empty"
    exact = decoded.astype(np.float64)
    bound = np.abs(exact).sum(axis=1)
    tame = bound < 1e30  # false for NaN too. Damage to one row must spare the others
    assert (np.abs(y[0] - exact.sum(axis=1)) <= 2e-3 * bound + 1e-30)[tame].all()
    return "multiplied"


def outcomes(path, device):
    try:
        model = vg.load_gguf(path)
    except ValueError as error:
        return [refusal(error)]
    found = []
    for name in model:
        try:
            found.append(multiply(model[name], device))
        except (ValueError, TypeError, vg.UnsupportedError, vg.OutOfMemoryError) as error:
            found.append(refusal(error))
    return found


def survey(folder, seeds, type_ids=range(44)):
    """Counts the outcomes. Anything but a right result or a clear error fails, and names its seed."""
    source, counts = original(folder), Counter()
    with vg.Device(disable=["coopmat"], limits={"max_memory": MOST_DEVICE_BYTES}) as device, np.errstate(all="ignore"):
        tracemalloc.start()
        try:
            for seed in seeds:
                path = folder / f"mutant{seed}.gguf"
                path.write_bytes(mutant(source, random.Random(seed), type_ids))
                try:
                    started = time.process_time()
                    counts.update(outcomes(path, device))
                    if time.process_time() - started >= MOST_CPU_S:  # lavapipe can take as long to compile a kernel
                        started = time.process_time()
                        outcomes(path, device)
                    assert time.process_time() - started < MOST_CPU_S
                    assert tracemalloc.get_traced_memory()[1] < MOST_HOST_BYTES
                except Exception as error:
                    raise AssertionError(f"seed {seed}: {error!r}") from error
                path.unlink()
        finally:
            tracemalloc.stop()
    assert not device._validation_messages
    return counts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(survey(Path(temporary), range(int(sys.argv[1]))))
