# shellcheck shell=bash
# Debian's Mesa, which compiles for AMD and Intel GPUs without one. It is unpacked with every library that it needs, the C
# library too, so it works on an older Debian and changes nothing outside .env/.

mesa=${env_dir:?}/mesa
mesa_release=trixie  # its backports have a Mesa that knows RDNA4's matrices
mesa_packages=(mesa-vulkan-drivers mesa-drm-shim)

debian_mirror() {
    # shellcheck disable=SC2016
    apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$'
}

unpack_mesa() {
    local state=$mesa/apt mirror=${VKGEMM_DEBIAN_MIRROR:-} suite
    has apt-get && has dpkg-deb || fail "Mesa comes from Debian's packages, so apt-get and dpkg-deb are needed"
    [[ -n $mirror ]] || mirror=$(debian_mirror || true)
    [[ -n $mirror ]] || fail "apt's sources name no Debian mirror. Set VKGEMM_DEBIAN_MIRROR to one"
    say "unpacking ${mesa_packages[*]} from Debian $mesa_release-backports into $mesa"
    rm -rf "$mesa"
    mkdir -p "$state"/{lists,archives}/partial "$state/empty"
    for suite in "$mesa_release" "$mesa_release-backports"; do
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
    done >"$state/sources.list"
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
    "${apt[@]}" install --download-only --no-install-recommends -t "$mesa_release-backports" "${mesa_packages[@]}" ||
        fail "could not download ${mesa_packages[*]}"
    printf '%s\0' "$state"/archives/*.deb | xargs -0 -P 2 -I {} dpkg-deb --extract {} "$mesa"
    rm -rf "$state"
}

set_up_mesa() {
    if ! is_stamped "$mesa" "$mesa_release ${mesa_packages[*]}"; then
        unpack_mesa
        stamp "$mesa" "$mesa_release ${mesa_packages[*]}"
    fi
    has cc || fail "the stub for Intel's kernel driver needs a C compiler, as cc"
    cc -O1 -Wall -shared -fPIC "${root:?}/tests/compilers/xe_stub.c" -o "$mesa/xe_stub.new"
    mv "$mesa/xe_stub.new" "$mesa/xe_stub.so"  # another run may have the old one loaded
    use_conda_loader
    use_conda_validation_layer
    export VKGEMM_MESA=$mesa
}
