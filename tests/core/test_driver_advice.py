import platform
import sys

import pytest

from vkgemm._core.driver_advice import install_advice


@pytest.fixture(autouse=True)
def plain_debian(monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "debian"})
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.delenv("NVIDIA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("release", "expected"),
    [
        ({"ID": "debian"}, "apt install libvulkan1 mesa-vulkan-drivers"),
        ({"ID": "linuxmint", "ID_LIKE": "ubuntu"}, "apt install"),
        ({"ID": "fedora"}, "dnf install vulkan-loader mesa-vulkan-drivers"),
        ({"ID": "rocky", "ID_LIKE": "rhel centos fedora"}, "dnf install"),
        ({"ID": "manjaro", "ID_LIKE": "arch"}, "pacman -S vulkan-icd-loader"),
        ({"ID": "opensuse-tumbleweed", "ID_LIKE": "opensuse suse"}, "zypper install libvulkan1"),
        ({"ID": "alpine"}, "apk add vulkan-loader"),
        ({"ID": "nixos", "ID_LIKE": "debian"}, "hardware.graphics.enable"),
        ({"ID": "gentoo"}, "libvulkan.so.1"),
        ({}, "libvulkan.so.1"),
    ],
)
def test_advice_follows_the_closest_known_distribution(monkeypatch, release, expected):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: release)
    assert expected in install_advice()
    assert install_advice().endswith(".")


@pytest.mark.parametrize("error", [FileNotFoundError(), UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid")])
def test_unreadable_os_release_gives_generic_advice(monkeypatch, error):
    def read_release():
        raise error

    monkeypatch.setattr(platform, "freedesktop_os_release", read_release)
    assert "libvulkan.so.1" in install_advice()


@pytest.mark.parametrize(("system", "expected"), [("Darwin", "molten-vk"), ("Windows", "graphics driver")])
def test_other_systems_get_no_linux_advice(monkeypatch, system, expected):
    monkeypatch.setattr(platform, "system", lambda: system)
    assert expected in install_advice()
    assert "apt" not in install_advice()


def test_conda_is_offered_only_to_its_own_interpreter(monkeypatch, tmp_path):
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "another"))
    assert "conda" not in install_advice()
    (tmp_path / "conda-meta").mkdir()
    assert "conda-forge libvulkan-loader mesa-lavapipe" in install_advice()
    assert "apt install" in install_advice()


@pytest.mark.parametrize(("devices", "advised"), [("all", True), ("0,1", True), ("none", False), ("", False)])
def test_nvidia_container_is_told_to_ask_for_graphics(monkeypatch, devices, advised):
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", devices)
    assert ("NVIDIA_DRIVER_CAPABILITIES" in install_advice()) == advised
