# shellcheck shell=bash
# Brings Python's packages from PyPI, and whatever else the machine lacks from conda-forge or Debian, into .env/.

say() { printf 'vkgemm: %s\n' "$*" >&2; }
fail() { say "$@"; exit 1; }
has() { command -v "$1" >/dev/null; }

# A folder's stamp is written last and names what it holds and where, so that an interrupted, outdated or moved
# one is made again.
is_stamped() { [[ -f $1/.stamp && $(<"$1/.stamp") == "$1 $2" ]]; }
stamp() { printf '%s\n' "$1 $2" >"$1/.stamp"; }

# conda_install NAME PACKAGE...: makes the prefix .env/NAME.
conda_install() {
    local prefix=${env_dir:?}/$1 conda
    shift
    if is_stamped "$prefix" "$*"; then return; fi
    conda=$(command -v micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}" | head -n 1) || true
    [[ -n $conda ]] || fail "$* is missing. Install micromamba, which can bring it, or see docs/install.md"
    say "installing $* from conda-forge into $prefix"
    rm -rf "$prefix"
    # A log rather than --quiet, with which micromamba hides its errors too.
    "$conda" create --yes --prefix "$prefix" --override-channels -c conda-forge "$@" >"$prefix.log" 2>&1 ||
        fail "could not install $*: see $prefix.log"
    stamp "$prefix" "$*"
}

debian_mirror() {
    # shellcheck disable=SC2016
    apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$'
}

# debian_unpack NAME SUITE PACKAGE...: makes the tree .env/NAME. It has every library that the packages need, the C
# library too, so it works on an older Debian and changes nothing outside .env/.
debian_unpack() {
    local tree=$env_dir/$1 suite=$2 mirror=${VKGEMM_DEBIAN_MIRROR:-}
    local state=$tree/apt
    shift 2
    if is_stamped "$tree" "$suite $*"; then return; fi
    has apt-get && has dpkg-deb || fail "$* come from Debian's packages, so apt-get and dpkg-deb are needed"
    [[ -n $mirror ]] || mirror=$(debian_mirror || true)
    [[ -n $mirror ]] || fail "apt's sources name no Debian mirror. Set VKGEMM_DEBIAN_MIRROR to one"
    say "unpacking $* from Debian $suite into $tree"
    rm -rf "$tree"
    mkdir -p "$state"/{lists,archives}/partial "$state/empty"
    printf "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n" \
        "$mirror" "${suite%-backports}" "$mirror" "$suite" | uniq >"$state/sources.list"
    # With nothing listed as installed, apt fetches every dependency.
    : >"$state/status"
    # The system's hooks would act on the system's own caches.
    printf '#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n' >"$state/apt.conf"
    local apt=(
        apt-get -qq -c "$state/apt.conf" -o Acquire::Languages=none -o Acquire::Retries=3
        -o "Dir::Etc::SourceList=$state/sources.list" -o "Dir::Etc::SourceParts=$state/empty"
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
    )
    "${apt[@]}" update --error-on=any || fail "could not read Debian's package lists from $mirror"
    "${apt[@]}" install --download-only --no-install-recommends -t "$suite" "$@" || fail "could not download $*"
    printf '%s\0' "$state"/archives/*.deb | xargs -0 -P 2 -I {} dpkg-deb --extract {} "$tree"
    rm -rf "$state"
    stamp "$tree" "$suite $*"
}

# use_venv NAME PYTHON [REQUIREMENT...]: the checkout, as editable, in .env/NAME.
use_venv() {
    local venv=$env_dir/$1 python=$2 contents
    shift 2
    contents=$(cksum <"${root:?}/pyproject.toml")
    if ! is_stamped "$venv" "$contents"; then
        say "installing vkgemm and its Python dependencies into $venv"
        "$python" -m venv --clear "$venv"
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "${root}[dev]" "$@"
        stamp "$venv" "$contents"
    fi
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}

# choose_python MINOR: sets $python to the machine's own Python 3.MINOR or later, or else to conda-forge's.
choose_python() {
    for python in ${VKGEMM_PYTHON:+"$VKGEMM_PYTHON"} python3 python3.{14..10}; do
        # Debian ships ensurepip, which venv needs, apart from the interpreter.
        if "$python" -c "import ensurepip, sys; sys.exit(sys.version_info < (3, $1))" 2>/dev/null; then return; fi
        [[ $python != "${VKGEMM_PYTHON:-}" ]] || fail "VKGEMM_PYTHON must name Python 3.$1 or later, with ensurepip"
    done
    use_conda_python 3.12
}

set_up_python() {
    local python
    choose_python 10
    use_venv venv "$python"
}

# Apart from the main one, which shows that the core needs no torch. PyTorch's operator suite imports expecttest.
# Compiling all of torch's modules would take longer than the rest of its installation.
set_up_torch_python() {
    local python
    choose_python 11  # for transformers
    use_venv torch "$python" --no-compile torch==2.13.0 diffusers==0.44.0 expecttest peft pillow prompt_toolkit psutil \
        fastapi llguidance prometheus_client uvicorn openai openai-agents jsonschema trl
}

set_up_model_libraries() {
    python -m pip install --quiet --disable-pip-version-check sentence-transformers
}

use_conda_python() {
    conda_install "python$1" "python=$1"
    python=$env_dir/python$1/bin/python
}

set_up_oldest_python() {
    local python
    use_conda_python 3.10
    use_venv oldest "$python" 'numpy==1.26.*' 'ml_dtypes==0.5.*' 'filelock==3.13.*'
}

# expose_libraries PREFIX_NAME LIBRARY...: puts just these on the library path. The prefix's whole lib folder would
# also replace the system's zlib, libffi and more in every program that we start.
expose_libraries() {
    local exposed=$env_dir/$1/exposed library
    shift
    mkdir -p "$exposed"
    for library; do
        [[ -L $exposed/$library ]] || ln -s "../lib/$library" "$exposed/$library"
    done
    export LD_LIBRARY_PATH=$exposed${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

use_conda_loader() {
    conda_install loader libvulkan-loader
    expose_libraries loader libvulkan.so.1
}

use_conda_lavapipe() {
    conda_install lavapipe mesa-lavapipe=26.2
    # NumPy loads the system's C++ runtime before Vulkan starts, and that may be too old for conda-forge's builds.
    expose_libraries lavapipe libstdc++.so.6 libgcc_s.so.1
    local manifests=("$env_dir"/lavapipe/share/vulkan/icd.d/lvp_icd*.json)
    export VK_DRIVER_FILES=${manifests[0]}
}

use_conda_validation_layer() {
    conda_install validation vulkan-validation-layers=1.4.341
    expose_libraries validation libVkLayer_khronos_validation.so libstdc++.so.6 libgcc_s.so.1
    export VK_LAYER_PATH=$env_dir/validation/share/vulkan/explicit_layer.d
}

# Asked afresh on every run, so that a GPU driver which is installed later takes over from lavapipe.
has_device() {
    [[ ${VKGEMM_LAVAPIPE:-0} == 0 ]] &&
        python -c 'import sys, vkgemm; sys.exit(all(each.problem for each in vkgemm.devices()))' 2>/dev/null
}

set_up_vulkan() {
    has_device || use_conda_loader
    if ! has_device; then
        if [[ ${VKGEMM_LAVAPIPE:-0} == 0 ]] && [[ -e /dev/nvidiactl || -e /dev/dri/renderD128 ]]; then
            say "this machine seems to have a GPU, but no Vulkan driver answers for it: see docs/install.md"
        fi
        use_conda_lavapipe
    fi
    if [[ ${VKGEMM_VALIDATION:-0} != 0 ]]; then use_conda_validation_layer; fi
}

set_up_shader_tools() {
    # A prefix of their own: beside the validation layer, shaderc may get a spirv-tools too old for the kernels.
    conda_install shader-tools shaderc=2026.3 spirv-tools
    export PATH=$env_dir/shader-tools/bin:$PATH
}
