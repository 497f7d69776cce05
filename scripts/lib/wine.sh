# shellcheck shell=bash
# Python for Windows, with PyPI's Windows wheels, under Debian's wine. Vulkan calls reach this machine's own driver.

wine=${env_dir:?}/wine

# Debian's wine expects to lie in /usr, beside its own release's C library.
relocate_wine() {
    local libraries=$wine/usr/lib/x86_64-linux-gnu
    local loader=$libraries/ld-linux-x86-64.so.2
    # Unlike the newer kind of search path, this one also serves the libraries that a program loads.
    "$loader" --library-path "$libraries" "$wine/usr/bin/patchelf" \
        --set-interpreter "$loader" --force-rpath --set-rpath "$libraries" "$WINELOADER" "${WINESERVER}64"
    ln -sf wineserver64 "$WINESERVER"
    ln -sfn . "$wine/usr/share/wine/wine"
}

use_wine() {
    debian_unpack wine trixie wine wine64 libvulkan1 patchelf
    export WINEPREFIX=$wine/prefix WINELOADER=$wine/usr/lib/wine/wine64 WINESERVER=$wine/usr/lib/wine/wineserver
    export PATH=$wine/usr/lib/wine:$PATH WINEDEBUG=${WINEDEBUG:--all}
    # Nothing may open a window. Microsoft's C runtime, which comes with Python, is taken before wine's own.
    export WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe,winewayland.drv=;ucrtbase=n,b"
    unset VKGEMM_VALIDATION  # wine shows a program no layers
    export KMP_AFFINITY=disabled  # or PyTorch's OpenMP calls a function that wine lacks
    if is_stamped "$WINEPREFIX" booted; then return; fi
    relocate_wine
    mkdir -p "$WINEPREFIX/drive_c/windows/system32"
    cp "$wine/usr/x86_64-w64-mingw32/lib/zlib1.dll" "$WINEPREFIX/drive_c/windows/system32"
    wine64 wineboot --init >"$wine.log" 2>&1 || fail "wine does not start: see $wine.log"
    wineserver --wait  # the boot goes on after that command has returned
    stamp "$WINEPREFIX" booted
}

# use_windows_venv NAME REQUIREMENT...: as use_venv, but Windows' own pip installs them, as it does for a user.
use_windows_venv() {
    local venv=$env_dir/$1 python=$env_dir/windows-python contents
    shift
    use_wine
    conda_install windows-python --platform=win-64 python=3.12
    export WINEPATH="Z:$venv/Scripts;Z:$python/Library/bin"
    contents=$(cksum <"${root:?}/pyproject.toml")
    if is_stamped "$venv" "$contents"; then return; fi
    say "installing vkgemm and its Python dependencies for Windows into $venv"
    wine64 "$python/python.exe" -m venv --clear "Z:$venv"
    wine64 python -m pip install --quiet --disable-pip-version-check --no-compile "$@"
    stamp "$venv" "$contents"
}

set_up_windows() { use_windows_venv windows --editable "Z:$root" hypothesis pytest; }
set_up_windows_torch() { use_windows_venv windows-torch --editable "Z:${root}[dev,torch]" torch==2.13.0; }
