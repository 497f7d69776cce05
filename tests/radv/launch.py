"""Starts the worker on the RADV that scripts/lib/radv.sh unpacked, with Mesa's shim in place of a GPU."""

import os
import subprocess
import sys
from pathlib import Path


def run_worker(gpu, *arguments):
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
    command = [loader, "--library-path", search_path, "--preload", shim, sys.executable, "-m", "radv.worker"]
    variables = {"VK_DRIVER_FILES": str(manifest), "AMDGPU_GPU_ID": gpu, "MESA_SHADER_CACHE_DISABLE": "true"}
    return subprocess.run([*command, *arguments], env=os.environ | variables, capture_output=True, text=True)
