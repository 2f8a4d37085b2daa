# Sourced by run and release. It installs the newest version of everything into $VENV, which is in
# the temporary folder $CI_SCRATCH. A script that one of them starts reuses both.

step() {
    printf '\n==== %s (at %d:%02d)\n' "$1" $((SECONDS / 60)) $((SECONDS % 60))
}

# make_venv FOLDER PYTHON_VERSION
make_venv() {
    local python=$2
    # uv downloads a Python that the machine lacks from GitHub, which not every runner reaches.
    if ! uv python find --system "$2" &>/dev/null && command -v micromamba >/dev/null; then
        python=$CI_SCRATCH/python-$2
        micromamba create --yes --quiet --prefix "$python" --channel conda-forge "python=$2"
    fi
    uv venv --quiet --seed --python "$python" "$1"
}

run_tests() {
    "$VENV/bin/pytest" -n 2 --dist worksteal "$@"
}

if [ -z "${CI_SCRATCH:-}" ]; then
    CI_SCRATCH=$(mktemp -d)
    trap 'rm -rf "$CI_SCRATCH"' EXIT
    export CI_SCRATCH VENV=$CI_SCRATCH/newest PATH=$CI_SCRATCH/uv/bin:$PATH
    unset PYTHONDONTWRITEBYTECODE # Many processes import the same packages.

    # Burn's conformance cases and other outside test files. Tests that need them skip without.
    if [ -z "${BURNJAX_SHARED:-}" ] && [ -d ../shared ]; then
        BURNJAX_SHARED=$(cd ../shared && pwd)
        export BURNJAX_SHARED
    fi

    step "Install"
    python3 -m pip install --quiet --root-user-action ignore --target "$CI_SCRATCH/uv" uv
    make_venv "$VENV" 3.12
    uv pip install --quiet --python "$VENV" --editable ".[hub,lint,test,torch,triton]" --group ci
    "$VENV/bin/python" -c "import jax; print('jax', jax.__version__)"
fi
