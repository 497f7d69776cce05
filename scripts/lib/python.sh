# shellcheck shell=bash
# The virtual environment, with the checkout installed as editable.

venv=${env_dir:?}/venv

# Debian ships ensurepip, which venv needs, apart from the interpreter.
is_suitable_python() { "$1" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; }

find_python() {
    local name candidate
    for name in python3 python python3.{14..10}; do
        while IFS= read -r candidate; do
            # In a nested run PATH leads to the environment that is about to be replaced.
            if [[ $candidate != "$venv"/* ]] && is_suitable_python "$candidate"; then
                printf '%s\n' "$candidate"
                return
            fi
        done < <(type -aP "$name")
    done
    return 1
}

create_venv() {
    local python
    if [[ -n ${VKGEMM_PYTHON:-} ]]; then
        python=$VKGEMM_PYTHON
        is_suitable_python "$python" || fail "VKGEMM_PYTHON=$python is not Python 3.10 or later with venv"
    elif ! python=$(find_python); then
        if prefers_conda; then
            conda_install python python=3.12
            python=$env_dir/python/bin/python
        else
            system_install python
            python=$(find_python) || fail "Python 3.10 or later is needed. Install it, or micromamba, and try again"
        fi
    fi
    say "installing vkgemm and its Python dependencies into $venv"
    rm -rf "$venv"
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "${root:?}[dev]"
}

set_up_python() {
    local contents
    contents=$(cksum <"$root/pyproject.toml")
    if ! is_stamped "$venv" "$contents" || [[ ! -x $venv/bin/python ]]; then
        create_venv
        stamp "$venv" "$contents"
    fi
    export VIRTUAL_ENV=$venv
    prepend_path PATH "$venv/bin"
}
