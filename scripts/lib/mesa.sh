# shellcheck shell=bash
# Debian's Mesa, which compiles for AMD and Intel GPUs without one.

set_up_mesa() {
    local mesa=${env_dir:?}/mesa
    debian_unpack mesa trixie-backports mesa-vulkan-drivers mesa-drm-shim  # the backports know RDNA4's matrices
    has cc || fail "the stub for Intel's kernel driver needs a C compiler, as cc"
    cc -O1 -Wall -shared -fPIC "${root:?}/tests/compilers/xe_stub.c" -o "$mesa/xe_stub.new"
    mv "$mesa/xe_stub.new" "$mesa/xe_stub.so"  # another run may have the old one loaded
    use_conda_loader
    use_conda_validation_layer
    export VKGEMM_MESA=$mesa
}
