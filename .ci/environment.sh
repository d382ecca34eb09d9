# Sourced by .ci/run and .ci/samplers: one temporary environment that holds the built package.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
export NUMBA_CACHE_DIR=$temporary_directory/numba
export PYTENSOR_FLAGS=base_compiledir=$temporary_directory/pytensor
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 UV_SYSTEM_CERTS=1
unset PYTHONPATH              # import the installed package, not the checkout
unset PYTHONDONTWRITEBYTECODE # many tests start a new interpreter
if [ -d ../shared/data ]; then
    FASTLADDER_DATA=$(realpath ../shared/data)
    export FASTLADDER_DATA
fi

# One pytest worker per core. A file stays on one worker, which builds its fixtures once. Files keep
# their order, so the tests that fork run before the manual's examples start JAX's threads.
parallel_pytest_options="-n logical --dist loadfile --no-loadscope-reorder --durations=10"

install_system_packages() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# Install the package with the extras in $1, and with each sampler extra that has wheels.
create_environment() {
    python3 -m venv "$temporary_directory/venv"
    source "$temporary_directory/venv/bin/activate"
    pip install --quiet uv
    uv pip install --quiet camb dulwich \
        ".[$1,arviz,cobaya,dynesty,getdist,iminuit,jax,nautilus,pymc,zeus]"
    python -c "import numba, sys; print('Python', sys.version.split()[0], 'Numba', numba.__version__)"
}

# Install the samplers that have no wheel for this Python.
build_samplers() {
    install_system_packages g++ gfortran liblapack-dev make
    uv pip install --quiet ultranest
    # CosmoSIS requires h5py, which has no Python 3.15 wheel; the tests need only dulwich of the
    # rest. COSMOSIS_DEBUG turns off compiler optimisation, which shortens the build.
    COSMOSIS_DEBUG=1 uv pip install --quiet --no-deps cosmosis
    uv pip install --quiet --only-binary nutpie nutpie 2>/dev/null ||
        echo "nutpie has no wheel for this Python, so its sampling test will skip."
}

# Test `fastladder warmup`, which fills the empty NUMBA_CACHE_DIR for every later step.
compile_kernels() {
    python -m pytest -q -p no:cacheprovider tests/samplers/heavy/test_warmup.py
}

test_samplers() {
    local directory=tests/samplers/heavy
    python -m pytest -q --disable-warnings $parallel_pytest_options \
        $directory --ignore=$directory/test_warmup.py
}
