"""Build the sdist and the wheel, inspect them, and run what the wheel and the git URL install.

The archives are built from the working tree. The git URL installs the last commit.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SPIRV_FOLDER = "vkgemm/_spirv"
SPIRV_LIMIT_BYTES = 4_000_000


def run(*command: str | Path, folder: Path, search_path: Path | None = None) -> str:
    """Return the command's output. PYTHONPATH is dropped because it could lead back to the checkout."""
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    if search_path:
        environment["PATH"] = str(search_path)
    result = subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True)
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}failed ({result.returncode}): {shlex.join(map(str, command))}")
    return result.stdout


def member_sizes(archive: Path) -> dict[str, int]:
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            return {member.filename: member.file_size for member in wheel.infolist()}
    with tarfile.open(archive) as sdist:
        return {member.name.partition("/")[2]: member.size for member in sdist}


def check_spirv(archive: Path) -> None:
    modules = [f"{SPIRV_FOLDER}/{module.name}" for module in (ROOT / SPIRV_FOLDER).glob("*.tar.xz")]
    if not modules:
        sys.exit(f"{SPIRV_FOLDER} holds no modules: run build_shaders.py")
    expected = [f"{SPIRV_FOLDER}/manifest.json", *sorted(modules)]
    sizes = member_sizes(archive)
    if missing := [name for name in expected if name not in sizes]:
        sys.exit(f"{archive.name} lacks {', '.join(missing)}")
    total = sum(sizes[name] for name in expected)
    if total > SPIRV_LIMIT_BYTES:
        sys.exit(f"{archive.name} holds {total:,} bytes of SPIR-V, above the limit of {SPIRV_LIMIT_BYTES:,}")
    print(f"{archive.name}: {len(modules)} modules and their manifest, {total:,} bytes", flush=True)


def check_installation(requirement: str, venv: Path, folder: Path) -> None:
    print(f"\nInstalling {requirement}", flush=True)
    programs = venv / "bin"
    python = programs / "python"
    run(python, "-m", "pip", "install", "--no-compile", requirement, folder=folder)

    location = run(python, "-c", "import vkgemm; print(vkgemm.__file__)", folder=folder).strip()
    if not Path(location).resolve().is_relative_to(venv):
        sys.exit(f"vkgemm was imported from {location}, not from the installation")

    # With nothing but the environment's own programs on PATH, glslc cannot be found.
    example = shutil.copy(ROOT / "examples/linear.py", folder)
    weights = shutil.copy(ROOT / "tests/data/smollm2-excerpt.gguf", folder)
    print(run(python, example, weights, folder=folder, search_path=programs), end="")
    print(run(programs / "vkgemm", "info", folder=folder, search_path=programs), end="", flush=True)

    # The dependencies stay, which saves most of the next installation's time.
    run(python, "-m", "pip", "uninstall", "--yes", "vkgemm", folder=folder)


def main() -> None:
    argparse.ArgumentParser(prog="scripts/check-install", description=__doc__).parse_args()
    with tempfile.TemporaryDirectory(prefix="vkgemm-install-") as name:
        folder = Path(name).resolve()
        # Given neither --sdist nor --wheel, build makes the wheel from the sdist.
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT, folder=folder)
        (sdist,) = folder.glob("*.tar.gz")
        (wheel,) = folder.glob("*.whl")
        check_spirv(sdist)
        check_spirv(wheel)

        venv = folder / "venv"
        run(sys.executable, "-m", "venv", venv, folder=folder)
        check_installation(str(wheel), venv, folder)
        check_installation(f"git+{ROOT.as_uri()}", venv, folder)


if __name__ == "__main__":
    main()
