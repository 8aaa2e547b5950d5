# Sourced by the other scripts. `environment NAME [EXTRAS]` sets $python to the interpreter of .cache/env-NAME,
# in which this checkout is installed. SPECJAX_PYTHON names the Python to build it from.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)

fail() {
    echo "error: $*" >&2
    exit 2
}

# Prints the path of a Python that is at least version 3.$2, if $1 is one.
python_at_least() {
    "$1" -c "import sys; sys.version_info >= (3, $2) or sys.exit(1); print(sys.executable)" 2>/dev/null
}

# pyenv's shims fail for versions that are installed but not selected, so each tool is tried, not just looked up.
have_uv() {
    uv --version >/dev/null 2>&1
}

usable_python() {
    python_at_least "$1" "$2" >/dev/null && { have_uv || "$1" -c "import ensurepip" 2>/dev/null; } &&
        python_at_least "$1" "$2"
}

find_python() {
    if [[ -n ${SPECJAX_PYTHON:-} ]]; then
        python_at_least "$SPECJAX_PYTHON" 11 || fail "SPECJAX_PYTHON=$SPECJAX_PYTHON is not Python 3.11 or newer"
        return
    fi
    local minor candidate versions=${PYENV_ROOT:-${HOME:-}/.pyenv}/versions
    # The newest JAX needs 3.12. The pins are tested on 3.12, so it goes before later versions.
    for minor in 12 13 14; do
        for candidate in "python3.$minor" "$versions/3.$minor".*/bin/python; do
            usable_python "$candidate" 12 && return
        done
    done
    usable_python python3 12 && return
    if have_uv; then
        uv python find --system '>=3.12' 2>/dev/null && return
        uv python install --no-bin 3.12 >&2 && uv python find --system 3.12 && return
    fi
    for candidate in python3.11 python3 "$versions"/3.11.*/bin/python; do
        usable_python "$candidate" 11 && return
    done
    fail "found no Python 3.11 or newer with venv: install one (on Debian or Ubuntu, python3-venv), or install uv"
}

pip_install() {
    if have_uv; then uv pip install --python "$python" "$@"; else "$python" -m pip install "$@"; fi
}

index_has() {
    pip_install --dry-run --no-deps --no-cache-dir --force-reinstall "$1" &>/dev/null
}

# Some package indexes have no libtpu at all. A bad pin is still an error, and so is an index that gives nothing.
add_libtpu() {
    pip_install --constraint constraints.txt --editable ".[tpu-compile]" && return
    ! index_has libtpu && index_has tqdm && touch "$folder/no-libtpu"
}

environment() {
    local folder=$root/.cache/env-$1 package=".${2:+[$2]}" base wanted
    python=$folder/bin/python
    wanted="$root $package ${SPECJAX_PYTHON:-} $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
    mkdir -p "$root/.cache"
    (
        # Two first runs at once would delete each other's work.
        if command -v flock >/dev/null; then flock 9; fi
        [[ -x $python && $(cat "$folder/installed" 2>/dev/null) == "$wanted" ]] && exit
        base=$(find_python) || exit
        if [[ $1 == cuda || $1 == tpu ]] && ! python_at_least "$base" 12 >/dev/null; then
            fail "the $1 kernels need a JAX that needs Python 3.12: install that Python, or uv, which fetches it"
        fi
        echo "Installing specjax into $folder with $base" >&2
        # The stamp is written last and removed first, so an interrupted install is redone from nothing.
        rm -f "$folder/installed" && rm -rf "$folder" && cd "$root" || exit
        {
            if have_uv; then uv venv --quiet --python "$base" "$folder"; else "$base" -m venv "$folder"; fi &&
                pip_install --constraint constraints.txt --editable "$package" &&
                if [[ $1 == test ]]; then add_libtpu; fi
        } >&2 || fail "the install failed; the lines above say why"
        echo "$wanted" >"$folder/installed"
    ) 9>"$folder.lock"
}

# The environment of the tests and of the code checks. libtpu is in it only to compile for TPUs.
test_environment() {
    environment test dev
    if [[ -e $root/.cache/env-test/no-libtpu ]]; then
        echo "warning: the package index gave no libtpu, so the tests that compile for TPUs are SKIPPED." \
            "Delete .cache/env-test to try again." >&2
    fi
    export JAX_PLATFORMS=${JAX_PLATFORMS:-cpu}
}
