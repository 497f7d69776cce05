"""Starts a module on a driver that scripts/lib/mesa.sh unpacked, with a stub in place of the GPU."""

import os
import subprocess
import sys
from pathlib import Path

from tests.compilers.families import FAMILIES

MANIFESTS = {"radv": "radeon_icd*.json", "anv": "intel_icd*.json"}


def run_worker(family, *arguments):
    return run_on(family, "tests.compilers.worker", (family, *arguments), {"MESA_SHADER_CACHE_DISABLE": "true"})


def run_on(family, module, arguments, variables, stderr=subprocess.PIPE):
    tree, family = Path(os.environ.get("VKGEMM_MESA", "")), FAMILIES[family]
    # The tree's own loader and C library, which may be newer than the system's.
    loader = next(tree.glob("usr/lib/*/ld-linux*"), None)
    if not loader:
        sys.exit(f"Mesa is missing: scripts/{family.driver} fetches it")
    if family.intel:
        stub = f"{tree / 'xe_stub.so'} libdrm.so.2"
        gpu = {"XE_STUB_GPU": " ".join(map(str, family.intel)), "INTEL_XE_IGNORE_EXPERIMENTAL_WARNING": "1"}
    else:
        stub, gpu = "libamdgpu_noop_drm_shim.so libdrm.so.2 libdrm_amdgpu.so.1", {"AMDGPU_GPU_ID": family.gpu}
    (manifest,) = tree.glob(f"usr/share/vulkan/icd.d/{MANIFESTS[family.driver]}")
    search_path = ":".join(filter(None, (os.environ.get("LD_LIBRARY_PATH"), str(loader.parent))))
    command = [loader, "--library-path", search_path, "--preload", stub, sys.executable, "-m", module]
    variables = os.environ | variables | gpu | {"VK_DRIVER_FILES": str(manifest)}
    return subprocess.run([*command, *arguments], env=variables, stdout=subprocess.PIPE, stderr=stderr, text=True)
