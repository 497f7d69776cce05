# shellcheck shell=bash
# Installs from conda-forge and from the system's packages. Like its neighbours, this file keeps to macOS's bash 3.2.

env_dir=${root:?}/.env

say() { printf 'vkgemm: %s\n' "$*" >&2; }
fail() { say "$@"; exit 1; }
has() { command -v "$1" >/dev/null; }

# A folder's stamp is written last and names what it holds and where, so that an interrupted, outdated or moved
# one is made again.
is_stamped() { [[ -f $1/.stamp && $(<"$1/.stamp") == "$1 $2" ]]; }
stamp() { printf '%s\n' "$1 $2" >"$1/.stamp"; }

# prepend_path VARIABLE ENTRY: leaves no empty entry, which would mean the working directory.
prepend_path() {
    local current=${!1:-}
    [[ $current == "$2" || $current == "$2":* ]] || export "$1=$2${current:+:$current}"
}

find_conda() {
    # Shell integration defines these tools as functions, which scripts do not inherit; the variables they do.
    local candidate
    for candidate in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
        if [[ -n $candidate ]] && command -v "$candidate"; then return; fi
    done
    return 1
}

prefers_conda() { [[ ${VKGEMM_PACKAGES:-} != system && $OSTYPE == linux* ]] && find_conda >/dev/null; }

# conda_install NAME PACKAGE...: makes the prefix .env/NAME.
conda_install() {
    local prefix=$env_dir/$1 conda
    shift
    if is_stamped "$prefix" "$*"; then return; fi
    conda=$(find_conda) || fail "micromamba, mamba or conda is needed to install $*"
    say "installing $* from conda-forge into $prefix"
    rm -rf "$prefix"
    # A log rather than --quiet, with which micromamba hides its errors too.
    if ! "$conda" create --yes --prefix "$prefix" --override-channels -c conda-forge "$@" >"$prefix.log" 2>&1; then
        tail -n 30 "$prefix.log"
        fail "could not install $*. Try again, or set VKGEMM_PACKAGES=system to use the system's packages"
    fi
    stamp "$prefix" "$*"
}

system_packages() {
    case $1:$2 in
        apt-get:python) echo python3 python3-venv ;;
        apt-get:loader) echo libvulkan1 ;;
        apt-get:driver) echo mesa-vulkan-drivers ;;
        apt-get:nvidia-libraries) echo libegl1 libxext6 ;;
        apt-get:validation) echo vulkan-validationlayers ;;
        dnf:python | zypper:python) echo python3 ;;
        dnf:loader | brew:loader) echo vulkan-loader ;;
        dnf:driver) echo mesa-vulkan-drivers ;;
        dnf:nvidia-libraries) echo libglvnd-egl libXext ;;
        dnf:validation | pacman:validation) echo vulkan-validation-layers ;;
        pacman:python | brew:python) echo python ;;
        pacman:loader) echo vulkan-icd-loader ;;
        pacman:driver) echo vulkan-swrast ;;
        pacman:nvidia-libraries) echo libglvnd libxext ;;
        zypper:loader) echo libvulkan1 ;;
        zypper:driver) echo libvulkan_lvp ;;
        zypper:nvidia-libraries) echo libglvnd libXext6 ;;
        zypper:validation | brew:validation) echo vulkan-validationlayers ;;
        brew:driver) if [[ $OSTYPE == darwin* ]]; then echo molten-vk; else echo mesa; fi ;;
        *) return 1 ;;
    esac
}

as_root() {
    if [[ $EUID -eq 0 ]]; then
        "$@"
    else
        has sudo || fail "sudo is missing. Run this as root, then try again: $*"
        sudo "$@"
    fi
}

# system_install python|loader|driver|nvidia-libraries|validation
system_install() {
    local manager names packages
    for manager in apt-get dnf pacman zypper brew ""; do
        if has "$manager"; then break; fi
    done
    names=$(system_packages "$manager" "$1") ||
        fail "no package manager here offers the missing $1. Install micromamba, or see docs/install.md"
    read -ra packages <<<"$names"
    say "installing $names system-wide with $manager"
    case $manager in
        apt-get)
            # One unreachable third-party source fails the update, yet leaves the lists that matter usable.
            as_root apt-get update -qq || true
            as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}"
            ;;
        dnf) as_root dnf install -y "${packages[@]}" ;;
        pacman) as_root pacman -S --needed --noconfirm "${packages[@]}" ;;
        zypper) as_root zypper --non-interactive install "${packages[@]}" ;;
        brew) brew install "${packages[@]}" ;;
    esac || fail "$manager could not install $names"
}
