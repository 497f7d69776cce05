# shellcheck shell=bash
# Brings the parts of Vulkan that the machine lacks. It asks afresh on every run, so a GPU driver that is installed
# later takes over from lavapipe.

probe() { "${venv:?}/bin/python" -I "${root:?}/scripts/lib/probe_vulkan.py" "$@" 2>/dev/null; }

# expose_libraries PREFIX_NAME LIBRARY...: puts just these on the library path. The prefix's whole lib folder would
# also replace the system's zlib, libffi and more in every program that we start.
expose_libraries() {
    local exposed=${env_dir:?}/$1/exposed library
    shift
    mkdir -p "$exposed"
    for library; do
        [[ -L $exposed/$library ]] || ln -s "../lib/$library" "$exposed/$library"
    done
    prepend_path LD_LIBRARY_PATH "$exposed"
}

# NumPy loads the system's C++ runtime before Vulkan starts, and that may be too old for conda-forge's builds.
expose_cxx_runtime() { expose_libraries "$1" libstdc++.so.6 libgcc_s.so.1; }

use_conda_loader() {
    conda_install loader libvulkan-loader
    expose_libraries loader libvulkan.so.1
}

use_conda_lavapipe() {
    # An old system loader does not know VK_DRIVER_FILES.
    use_conda_loader
    conda_install lavapipe mesa-lavapipe=26.2
    expose_cxx_runtime lavapipe
    local manifests=("$env_dir"/lavapipe/share/vulkan/icd.d/lvp_icd*.json)
    export VK_DRIVER_FILES=${manifests[0]}
}

# Homebrew's folders are not among the places where libraries and drivers are looked for.
search_homebrew() {
    has brew || return 0
    local prefix
    prefix=$(brew --prefix)
    if [[ $OSTYPE == darwin* ]]; then
        prepend_path DYLD_LIBRARY_PATH "$prefix/opt/vulkan-loader/lib"
    else
        prepend_path LD_LIBRARY_PATH "$prefix/opt/vulkan-loader/lib"
    fi
    export XDG_DATA_DIRS=${XDG_DATA_DIRS:-/usr/local/share:/usr/share}:$prefix/share
}

set_up_loader() {
    if probe loader; then return; fi
    if prefers_conda; then
        use_conda_loader
    else
        search_homebrew
        probe loader || system_install loader
    fi
    probe loader || fail "the Vulkan loader is installed, but does not load"
}

# Containers often get NVIDIA's driver without the libraries that it loads, or in a folder that nothing searches.
complete_nvidia_driver() {
    local mounted=/usr/local/nvidia/share
    if [[ -f $mounted/vulkan/icd.d/nvidia_icd.json ]]; then
        export XDG_DATA_DIRS=${XDG_DATA_DIRS:-/usr/local/share:/usr/share}:$mounted
        export __EGL_VENDOR_LIBRARY_DIRS=$mounted/glvnd/egl_vendor.d
    elif ! compgen -G '/etc/vulkan/icd.d/nvidia*' >/dev/null &&
        ! compgen -G '/usr/share/vulkan/icd.d/nvidia*' >/dev/null; then
        return 0
    fi
    if probe libraries libEGL.so.1 libXext.so.6; then return; fi
    if prefers_conda; then
        conda_install nvidia-libraries libegl xorg-libxext
        expose_libraries nvidia-libraries \
            libEGL.so.1 libGLdispatch.so.0 libXext.so.6 libX11.so.6 libxcb.so.1 libXau.so.6 libXdmcp.so.6
        local system_vendors=/etc/glvnd/egl_vendor.d:/usr/share/glvnd/egl_vendor.d
        export __EGL_VENDOR_LIBRARY_DIRS=${__EGL_VENDOR_LIBRARY_DIRS:-$system_vendors}
    else
        system_install nvidia-libraries
    fi
}

set_up_driver() {
    if probe device; then return; fi
    complete_nvidia_driver
    if probe device; then return; fi

    local chosen=${VK_DRIVER_FILES:-${VK_ICD_FILENAMES:-}}
    [[ -z $chosen ]] || fail "$chosen gives no Vulkan 1.2 device. Mend or unset VK_DRIVER_FILES and VK_ICD_FILENAMES"
    if [[ -e /dev/nvidiactl || -e /dev/dri/renderD128 ]]; then
        say "this machine seems to have a GPU, but no Vulkan driver answers for it: see docs/install.md"
    fi
    if prefers_conda; then use_conda_lavapipe; else system_install driver; fi
    probe device || fail "a driver is installed, but gives no Vulkan 1.2 device. VK_LOADER_DEBUG=all tells why"
}

use_conda_validation_layer() {
    conda_install validation vulkan-validation-layers=1.4.341
    expose_cxx_runtime validation
    expose_libraries validation libVkLayer_khronos_validation.so
    export VK_LAYER_PATH=$env_dir/validation/share/vulkan/explicit_layer.d
}

set_up_validation_layer() {
    if probe validation; then return; fi
    if prefers_conda; then use_conda_validation_layer; else system_install validation; fi
    probe validation || fail "the validation layer is installed, but does not load"
}

set_up_vulkan() {
    local validation=${VKGEMM_VALIDATION:-0}
    if [[ ${VKGEMM_LAVAPIPE:-0} != 0 ]]; then
        use_conda_lavapipe
        # A system's layer may be older than the extensions that this driver has.
        if [[ $validation != 0 ]]; then use_conda_validation_layer; fi
    fi
    if ! probe device; then
        set_up_loader
        set_up_driver
    fi
    if [[ $validation != 0 ]]; then set_up_validation_layer; fi
}

set_up_shader_tools() {
    # A prefix of their own: beside the validation layer, shaderc may get a spirv-tools too old for the kernels.
    conda_install shader-tools shaderc=2026.3 spirv-tools
    prepend_path PATH "$env_dir/shader-tools/bin"
}
