import os
from pathlib import Path

WARMUP = """
from fastladder.cli.maintenance import compile_all_kernels

compile_all_kernels()

import importlib, inspect, pkgutil
import numba
import fastladder_kernels
from fastladder_kernels.density import _compile_cached, get_c_function
from fastladder_kernels.terms.vector_functions import compile_vector_function

def is_kernel(item):
    return isinstance(item, numba.core.dispatcher.Dispatcher)

def get_compiler(item):
    if not inspect.isfunction(item):
        return None
    signature = inspect.signature(item)
    names = [*signature.parameters]
    if names == ["p", "values", "jacobian", "floats", "integers"]:
        return compile_vector_function
    is_term = len(names) == 4 and names[3] == "integers" and names[0] in ("theta", "z")
    return get_c_function if is_term and signature.return_annotation is float else None

def was_compiled(item):
    if is_kernel(item):
        return bool(item.signatures)
    misses = _compile_cached.cache_info().misses
    get_compiler(item)(item)
    return _compile_cached.cache_info().misses == misses

kernels = {}
for module in pkgutil.walk_packages(fastladder_kernels.__path__, "fastladder_kernels."):
    for name, item in vars(importlib.import_module(module.name)).items():
        if (is_kernel(item) or get_compiler(item)) and item.__module__ == module.name:
            kernels[f"{module.name}.{name}"] = item
print("Found:", *kernels)
print("Missed:", [name for name, item in kernels.items() if not was_compiled(item)])
"""
JOB = """
import fastladder as fl

ladder = fl.load("example")
fit = fl.Model(ladder, robust=True, selection="shared").fit(2000)
fl.predictive_checks(fit.model, mocks=100)
fl.null_test(fl.Model(ladder, selection="host"), mocks=1000)
fl.type2.Model(fl.type2.simulate(), outliers=True).fit(2000)
"""


def test_warmup_leaves_nothing_to_compile(run_python, tmp_path):
    # If the configured cache is empty, fill that one, so that later tests need not compile again.
    cache_directory = Path(os.environ.get("NUMBA_CACHE_DIR") or tmp_path)
    if any(cache_directory.rglob("*.nbi")):
        cache_directory = tmp_path
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(cache_directory)}
    output = run_python(WARMUP, env=environment)
    assert (
        "solvers.nuts.advance_chain" in output and "terms.quadratic._evaluate_quadratic" in output
    )
    assert "Missed: []" in output
    assert f"The kernels are in {cache_directory}" in output
    job_output = run_python(JOB, env={**environment, "NUMBA_DEBUG_CACHE": "1"})
    assert "data loaded" in job_output and "data saved" not in job_output
