"""Starts a module on the RADV that scripts/lib/radv.sh unpacked, with Mesa's shim in place of a GPU."""

import os
import subprocess
import sys
from pathlib import Path

# Each family's GPU, as the shim names it, and its subgroup sizes. The slowest to compile come first.
FAMILIES = {
    "rdna3": ("navi31", (32, 64)),
    "rdna4": ("gfx1201", (32, 64)),
    "rdna2": ("navi21", (32, 64)),
    "gcn4": ("polaris10", (64,)),
    "gcn5": ("vega20", (64,)),
}


def run_worker(family, *arguments):
    return run_in_radv(
        FAMILIES[family][0], "tests.radv.worker", (family, *arguments), {"MESA_SHADER_CACHE_DISABLE": "true"}
    )


def run_in_radv(gpu, module, arguments, variables, stderr=subprocess.PIPE):
    tree = Path(os.environ.get("VKGEMM_RADV", ""))
    drivers = list(tree.glob("usr/lib/*/libvulkan_radeon.so"))
    if not drivers:
        sys.exit("RADV is missing: scripts/radv fetches it")
    libraries = drivers[0].parent
    (manifest,) = tree.glob("usr/share/vulkan/icd.d/radeon_icd*.json")
    # The tree's own loader and C library, which may be newer than the system's.
    loader = next(libraries.glob("ld-linux*"))
    search_path = ":".join(filter(None, (os.environ.get("LD_LIBRARY_PATH"), str(libraries))))
    shim = "libamdgpu_noop_drm_shim.so libdrm.so.2 libdrm_amdgpu.so.1"
    command = [loader, "--library-path", search_path, "--preload", shim, sys.executable, "-m", module]
    variables = os.environ | variables | {"VK_DRIVER_FILES": str(manifest), "AMDGPU_GPU_ID": gpu}
    return subprocess.run([*command, *arguments], env=variables, stdout=subprocess.PIPE, stderr=stderr, text=True)
