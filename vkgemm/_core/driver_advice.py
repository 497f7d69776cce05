"""What to install on this system to get a Vulkan device."""

import os
import platform
import sys
from pathlib import Path

_MESA = "for AMD and Intel GPUs and the CPU; NVIDIA's driver brings its own Vulkan support"
_APT = f"Run `sudo apt install libvulkan1 mesa-vulkan-drivers` ({_MESA})."
_DNF = f"Run `sudo dnf install vulkan-loader mesa-vulkan-drivers` ({_MESA})."

# Keyed by the ID and ID_LIKE values of os-release.
_BY_DISTRIBUTION = {
    "debian": _APT,
    "ubuntu": _APT,
    "fedora": _DNF,
    "rhel": _DNF,
    "arch": (
        "Run `sudo pacman -S vulkan-icd-loader` with one of nvidia-utils, vulkan-radeon, vulkan-intel "
        "or, for the CPU, vulkan-swrast."
    ),
    "suse": (
        "Run `sudo zypper install libvulkan1` with one of libvulkan_radeon, libvulkan_intel or, for the CPU, "
        "libvulkan_lvp (NVIDIA's driver brings its own Vulkan support)."
    ),
    "alpine": (
        "Run `apk add vulkan-loader` as root with one of mesa-vulkan-ati, mesa-vulkan-intel "
        "or, for the CPU, mesa-vulkan-swrast."
    ),
    "nixos": "Set `hardware.graphics.enable = true` and put vulkan-loader's lib folder on LD_LIBRARY_PATH.",
}
_GENERIC = "Install the Vulkan loader (libvulkan.so.1) and your GPU's Vulkan driver, or Mesa's lavapipe for the CPU."
_CONDA = "In this conda environment, `conda install -c conda-forge libvulkan-loader mesa-lavapipe` gives a CPU driver."
_NVIDIA_CONTAINER = (
    "Start this container with `--gpus all -e NVIDIA_DRIVER_CAPABILITIES=all`, since NVIDIA's default leaves Vulkan "
    "out, and install the Vulkan loader, libEGL and libXext in it (Debian and Ubuntu: libvulkan1 libegl1 libxext6)."
)
_MACOS = (
    'Run `brew install vulkan-loader molten-vk`, and set DYLD_LIBRARY_PATH to "$(brew --prefix vulkan-loader)/lib".'
)
_WINDOWS = "Install the current graphics driver from NVIDIA, AMD or Intel, which includes Vulkan."


def install_advice() -> str:
    """Return the sentence or two that a `NoDeviceError` ends with."""
    system = platform.system()
    if system == "Windows":
        return _WINDOWS
    if system == "Darwin":
        return _MACOS
    if _in_nvidia_container():
        return _NVIDIA_CONTAINER
    advice = next((_BY_DISTRIBUTION[name] for name in _distribution_names() if name in _BY_DISTRIBUTION), _GENERIC)
    return f"{advice} {_CONDA}" if _in_conda_environment() else advice


def _distribution_names() -> list[str]:
    """Return this distribution's name and then its relatives', closest first."""
    try:
        release = platform.freedesktop_os_release()
    except (OSError, UnicodeDecodeError):  # Advice must never hide the error that it is for.
        return []
    return [release.get("ID", ""), *release.get("ID_LIKE", "").split()]


def _in_nvidia_container() -> bool:
    # NVIDIA's images and container toolkit set this; "none" asks for no GPU.
    return os.environ.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "none")


def _in_conda_environment() -> bool:
    # Not CONDA_PREFIX: only an environment's own interpreter finds the libraries installed in it.
    return Path(sys.prefix, "conda-meta").is_dir()
