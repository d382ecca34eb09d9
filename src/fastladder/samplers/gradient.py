"""Adapters for gradient-based samplers: nutpie, PyMC, and JAX for BlackJAX and NumPyro."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy from nutpie.compiled_pyfunc import from_pyfunc

from fastladder.errors import InputError
from fastladder.extras import import_extra
from fastladder.inference.posterior import Posterior
from fastladder.samplers.unconstrained import Unconstrained
from fastladder.validation import Floats
lazy from fastladder.samplers.pytensor_ops import DensityOp, ReportOp

type ValueAndGradient = Callable[[Any], tuple[Any, Floats]]


def nutpie_model(model: Posterior) -> Any:
    """Return a compiled model for ``nutpie.sample``, whose trace holds the parameters and H0."""
    import_extra("nutpie")
    return from_pyfunc(**build_nutpie_arguments(model))


def build_nutpie_arguments(model: Posterior) -> dict[str, Any]:
    """Return the keyword arguments of nutpie's ``from_pyfunc``: callbacks and trace layout."""
    unconstrained = Unconstrained(model)
    names = list(model.reported(model.laplace.point))

    def expand(z: Floats) -> dict[str, Floats]:
        columns = model.reported(unconstrained.constrain(z))
        return {name: np.asarray(value) for name, value in columns.items()}

    return {
        "ndim": model.ndim,
        "make_logp_fn": lambda: unconstrained.log_density_and_gradient,
        "make_expand_fn": lambda *_: expand,
        "expanded_dtypes": [np.dtype(np.float64)] * len(names),
        "expanded_shapes": [()] * len(names),
        "expanded_names": names,
        "make_initial_point_fn": lambda seed: unconstrained.initial_points(1, seed % 2**63)[0],
    }


def for_pytensor(value_and_gradient: ValueAndGradient) -> Callable[[Any], Any]:
    """Return a differentiable function of a PyTensor vector, for ``pm.Potential``.

    Parameters
    ----------
    value_and_gradient
        Such as ``model.log_likelihood_and_gradient``, to use it with PyMC priors.
    """
    import_extra("pytensor", "pymc")
    return DensityOp(value_and_gradient)


def pymc_model(model: Posterior) -> Any:
    """Return a ``pymc.Model`` that samples ``unconstrained`` and records the parameters and H0.

    ``pymc.sample`` runs its chains in worker processes, which import the calling script. Pass
    ``cores=1``, or call it under ``if __name__ == "__main__":``.
    """
    pymc = import_extra("pymc")
    unconstrained = Unconstrained(model)
    report = ReportOp(model, unconstrained)
    with pymc.Model() as result:
        z = pymc.Flat("unconstrained", shape=model.ndim)
        pymc.Potential("log_density", for_pytensor(unconstrained.log_density_and_gradient)(z))
        for name, value in zip(report.names, report(z, return_list=True), strict=True):
            pymc.Deterministic(name, value)
    return result


def for_jax(value_and_gradient: ValueAndGradient) -> Callable[[Any], Any]:
    """Return a function of a float64 vector that JAX can ``jit``, ``vmap`` and differentiate once.

    Parameters
    ----------
    value_and_gradient
        ``Unconstrained(model).log_density_and_gradient``, or
        ``model.log_likelihood_and_gradient`` to use it with other priors.
    """
    jax = import_extra("jax")

    def evaluate_on_host(points: Any) -> tuple[Floats, Floats]:
        points = np.asarray(points)
        values, gradients = value_and_gradient(points.reshape(-1, points.shape[-1]))
        return values.reshape(points.shape[:-1]), gradients.reshape(points.shape)

    def compute_value_and_gradient(x: Any) -> Any:
        if x.dtype != np.float64:
            raise InputError(
                f"The densities need float64, not {x.dtype}. Before making any array, call "
                "jax.config.update('jax_enable_x64', True)."
            )
        shapes = [jax.ShapeDtypeStruct(shape, x.dtype) for shape in (x.shape[:-1], x.shape)]
        return jax.pure_callback(evaluate_on_host, tuple(shapes), x, vmap_method="expand_dims")

    density = jax.custom_vjp(lambda x: compute_value_and_gradient(x)[0])
    density.defvjp(
        compute_value_and_gradient, lambda gradient, weight: (weight[..., None] * gradient,)
    )
    return density
