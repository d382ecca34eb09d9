"""``Term``, a user's log-density written as a Python function, and a posterior of terms alone."""

import difflib
import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastladder.errors import InputError, format_names, require_choice
from fastladder.inference.fit import Fit
from fastladder.inference.mode_scan import ScanSpace
from fastladder.inference.optimisation import Laplace
from fastladder.inference.posterior import Posterior
from fastladder.inference.priors import Prior, convert_h0_prior, get_prior_scale, require_prior
from fastladder.inference.user_compilation import compile_user_function
from fastladder.options.base import merge_options
from fastladder.options.ladder import Options
from fastladder.options.priors import Normal, Range
from fastladder.validation import Floats, as_floats, require_finite
from fastladder_kernels import density
from fastladder_kernels.terms.transforms import make_gather_term
from fastladder_kernels.terms.user_functions import get_failure_point, pack_user_function
from fastladder_kernels.terms.vector_functions import (
    VectorFunction,
    VectorFunctionSet,
    make_sum_term,
)

_DIFFERENCE_STEP = 1e-6  # of a parameter's scale, for central differences
_GRADIENT_RTOL = 1e-4  # relative error of a gradient; central differences are good to about 1e-8


class UserFunction:
    """The base of ``Term`` and ``Shift``: a compiled ``function(p, row)`` of named parameters."""

    def __init__(
        self,
        function: Callable[..., float],
        parameters: str | Sequence[str],
        gradient: Callable[..., Any] | None,
        matrix_rows: bool = False,
    ) -> None:
        class_name = type(self).__name__
        for argument in (function,) if gradient is None else (function, gradient):
            if not hasattr(getattr(argument, "py_func", argument), "__closure__"):
                raise InputError(
                    f"A {class_name} takes a plain function or lambda, not {argument!r}."
                )
        self.parameters = (parameters,) if isinstance(parameters, str) else tuple(parameters)
        names = self.parameters
        if not names or len({name for name in names if isinstance(name, str)}) < len(names):
            raise InputError(f"A {class_name} needs its parameters' names, each once, not {names}.")
        self.compiled = compile_user_function(function, gradient, matrix_rows)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.compiled.name}({', '.join(self.parameters)})>"

    def make_vector_function(self, rows: Floats, scales: Mapping[str, float]) -> VectorFunction:
        """Bind the function to ``rows``. ``scales`` sets the difference steps; the default is 1."""
        steps = _DIFFERENCE_STEP * np.array([scales.get(name, 1.0) for name in self.parameters])
        return pack_user_function(self.compiled, rows, steps)  # type: ignore[arg-type]


class Term(UserFunction):
    """A summand of the log-likelihood, compiled by Numba.

    Parameters
    ----------
    function
        ``function(p, data)`` gives the log-density, or ``-inf`` outside its support. ``p`` holds
        the named ``parameters``, in order.
    parameters
        A model's own, or new ones, each of which needs a prior.
    data
        A vector or matrix of numbers.
    gradient
        ``gradient(p, data)`` gives a tuple or array of the derivatives by ``p``. It is checked.
        The default is central differences, which cost two more calls for each parameter.

    Examples
    --------
    >>> import fastladder as fl
    >>> def pull(p, data):
    ...     return -0.5 * ((10 ** (p[0] / 5) - data[0]) / data[1]) ** 2
    >>> model = fl.Model(fl.load("example"), terms=[fl.Term(pull, ["5logH0"], data=[67.4, 0.5])])
    """

    def __init__(
        self,
        function: Callable[..., float],
        parameters: str | Sequence[str],
        data: ArrayLike = (),
        *,
        gradient: Callable[..., Any] | None = None,
    ) -> None:
        values = np.array(as_floats("data", () if data is None else data), ndmin=1)
        if values.ndim > 2:
            raise InputError(f"A Term's data is a vector or a matrix, not of shape {values.shape}.")
        self.data = require_finite("data", values)
        super().__init__(function, parameters, gradient, matrix_rows=values.ndim == 2)

    def bind_data(self, scales: Mapping[str, float]) -> BoundUserFunction:
        """Return the function bound to its ``data``, given the parameters' ``scales`` by name."""
        return BoundUserFunction(self, self.data[None], scales)


class BoundUserFunction:
    """A user's function with the rows of data that one model calls it on."""

    def __init__(
        self, user_function: UserFunction, rows: Floats, scales: Mapping[str, float]
    ) -> None:
        self.user_function = user_function
        self.rows = rows
        self.vector_function = user_function.make_vector_function(rows, scales)

    def make_term(self) -> density.DensityTerm:
        """Return the sum of the function's values, as a term of the function's parameters."""
        return make_sum_term(
            VectorFunctionSet([self.vector_function], [range(len(self.user_function.parameters))])
        )

    def describe(self) -> dict[str, Any]:
        """Return JSON values. The hash covers only the data, as bytecode varies with Python."""
        return {
            "kind": type(self.user_function).__name__,
            "function": self.user_function.compiled.name,
            "parameters": list(self.user_function.parameters),
            "sha256": hashlib.sha256(self.rows.tobytes()).hexdigest(),
        }

    def validate_at(self, points: Floats) -> None:
        """Raise ``InputError`` if the function raises, or its gradient is wrong, at ``points``."""
        functions = VectorFunctionSet([self.vector_function], [range(points.shape[1])])
        values = functions.compute_values(points)
        jacobians = [functions.compute_jacobians(point)[0] for point in points]
        self.raise_deferred_error()
        is_finite = np.isfinite(values).all(axis=1)
        if self.user_function.compiled.gradient and is_finite.any():
            self._check_gradient(functions, points[is_finite], np.array(jacobians)[is_finite])

    def _check_gradient(
        self, functions: VectorFunctionSet, points: Floats, jacobians: Floats
    ) -> None:
        arity = points.shape[1]
        steps = self.vector_function.floats[arity : 2 * arity]
        for j, name in enumerate(self.user_function.parameters):
            step = steps[j] * np.eye(arity)[j]
            above, centre, below = (functions.compute_values(points + k * step) for k in (1, 0, -1))
            with np.errstate(invalid="ignore"):
                expected = (above - below) / (2 * steps[j])
                # The second difference allows for a kink, and the value's size for rounding.
                noise = (abs(above - 2 * centre + below) + 1e-13 * abs(centre)) / steps[j]
                tolerance = _GRADIENT_RTOL * abs(expected) + noise + 1e-12
                is_mismatched = np.isfinite(expected) & ~(
                    abs(jacobians[:, j] - expected) <= tolerance
                )
            if is_mismatched.any():
                point, row = np.argwhere(is_mismatched)[0]
                raise InputError(
                    f"The gradient of {self.user_function.compiled.name} is wrong: at "
                    f"{self._format_point(points[point])} it gives {jacobians[point, j, row]:.6g} "
                    f"for {name}, where differences of the function give "
                    f"{expected[point, row]:.6g}. Correct it, or pass gradient=None."
                )

    def _format_point(self, p: Floats) -> str:
        return format_names(
            f"{name} = {x:.6g}" for name, x in zip(self.user_function.parameters, p, strict=True)
        )

    def raise_deferred_error(self) -> None:
        """Raise ``InputError`` if the function raised inside a kernel, which used ``-inf``."""
        p = get_failure_point(self.vector_function)
        if p is None:
            return
        compiled = self.user_function.compiled
        for function in filter(None, (compiled.function, compiled.gradient)):
            try:
                results = [function(p, row) for row in self.rows]
            except IndexError:
                raise InputError(
                    f"{function.__name__} reads out of bounds at {self._format_point(p)}. "
                    f"It gets {len(p)} parameters, and data of shape {self.rows.shape[1:]}."
                ) from None
            except Exception as error:
                raise InputError(
                    f"{function.__name__} raises {error!r} at {self._format_point(p)}."
                ) from None
        raise InputError(
            f"The gradient of {compiled.name} must give {len(p)} derivatives, one for each "
            f"parameter, not {np.size(results[0])}."
        )


def require_priors(
    functions: Iterable[UserFunction], model_names: Collection[str], prior_names: Collection[str]
) -> list[str]:
    """Return the parameters of ``functions`` that are not among ``model_names``.

    Raise ``InputError`` if one of them is not among ``prior_names``.
    """
    new_names = []
    for function in functions:
        for name in function.parameters:
            if name == "H0":
                raise InputError(f"{function} must name 5logH0: H0 is 10 ** (that / 5).")
            if name not in model_names and name not in prior_names:
                raise InputError(
                    f"{function} names {name}, which the model does not have. A new parameter "
                    f"needs a prior: priors={{{name!r}: fl.Normal(mean, sd)}}."
                    f"{_suggest_name(name, model_names)}"
                )
            if name not in model_names and name not in new_names:
                new_names.append(name)
    return new_names


def _suggest_name(name: str, valid_names: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name, list(valid_names), n=1)
    return f" Or did you mean {nearest[0]!r}?" if nearest else ""


_H0_PARAMETER = "5logH0"
_TRIAL_POINT_COUNT = 256


def _get_parameter_name(prior_name: str) -> str:
    """Return the parameter to which the key ``prior_name`` of ``priors`` refers."""
    return _H0_PARAMETER if prior_name == "H0" else prior_name


class TermsPosterior(Posterior[Fit]):
    """A likelihood that is the sum of some ``Term``s, for every sampler and adapter.

    Each parameter needs a ``Normal`` or a ``Range``, and theta follows the order of ``priors``.
    One named ``5logH0`` is reported as H0 too, and its prior may be given as that of "H0".

    ``compare`` takes the terms' ``data`` as the measurements, and requires the same arrays in every
    model. It cannot check numbers that a function reads from a global or a closure.

    >>> import fastladder as fl
    >>> term = fl.Term(lambda p, data: -0.5 * ((p[0] - data) ** 2).sum(), "x", data=[1.0, 3.0])
    >>> fit = fl.TermsPosterior([term], {"x": fl.Range(-10, 10)}).fit()
    >>> round(fit.estimate("x").mean)
    2
    """

    _fit_type = Fit

    def __init__(self, terms: Sequence[Term], priors: Mapping[str, Normal | Range]) -> None:
        if not (isinstance(terms, Sequence) and terms and all(isinstance(t, Term) for t in terms)):
            raise InputError(f"terms takes a list of fastladder.Term, not {terms!r}.")
        self.terms = tuple(terms)
        self.priors = {name: require_prior(name, prior) for name, prior in priors.items()}
        by_parameter = {
            _get_parameter_name(name): convert_h0_prior(prior) if name == "H0" else prior
            for name, prior in self.priors.items()
        }
        used_names = require_priors(terms, (), by_parameter)
        for name in by_parameter:
            require_choice("parameter in priors", name, used_names)
        self.names = tuple(by_parameter)
        self.h0_parameter = _H0_PARAMETER if _H0_PARAMETER in self.names else None
        self.prior = Prior.from_priors(list(by_parameter.values()))
        scales = {name: get_prior_scale(prior) for name, prior in by_parameter.items()}
        self._bound_functions = [term.bind_data(scales) for term in terms]
        trial_points = self._draw_from_prior()
        for term, function in zip(terms, self._bound_functions, strict=True):
            function.validate_at(trial_points[:32, self._get_parameter_indices(term)])

    def _get_parameter_indices(self, term: Term) -> list[int]:
        return [self.names.index(name) for name in term.parameters]

    def _draw_from_prior(self) -> Floats:
        return self.prior_transform(
            np.random.default_rng(0).random((_TRIAL_POINT_COUNT, self.ndim))
        )

    def _build_likelihood_terms(self) -> list[density.DensityTerm]:
        return [
            make_gather_term(
                density.Density(len(term.parameters), [function.make_term()]),
                self._get_parameter_indices(term),
            )
            for term, function in zip(self.terms, self._bound_functions, strict=True)
        ]

    def _compute_initial_estimate(self) -> Laplace:
        draws = self._draw_from_prior()
        return Laplace(draws[self.log_posterior(draws).argmax()], np.diag(draws.var(axis=0)))

    def _get_scan_space(self) -> ScanSpace:
        return ScanSpace(range(self.ndim))

    def _propose_mode_starts(self, mode: Laplace) -> Floats:
        return np.vstack(
            [self.prior.make_axis_grid(mode.point, range(self.ndim)), self._draw_from_prior()[:32]]
        )

    def _raise_deferred_errors(self) -> None:
        for function in self._bound_functions:
            function.raise_deferred_error()

    @property
    def data_fingerprint(self) -> str:
        """A digest of the terms' non-empty ``data`` arrays, whatever the order of the terms."""
        arrays = sorted(
            (term.data.shape, term.data.tobytes()) for term in self.terms if term.data.size
        )
        digest = hashlib.sha256(repr([shape for shape, _ in arrays]).encode())
        for _, contents in arrays:
            digest.update(contents)
        return digest.hexdigest()

    def variant(self, **changes: Any) -> TermsPosterior:
        """Return this posterior with ``terms`` and ``priors`` merged into its own.

        A term replaces one on the same parameters, and is otherwise added. Priors merge by name.
        """
        for name in changes:
            require_choice("option", name, ("terms", "priors"))
        options = merge_options(Options(terms=self.terms, priors=self.priors), changes)
        new_priors = changes.get("priors") or {}
        new_names = set(map(_get_parameter_name, new_priors))
        # A new prior on "H0" also replaces one on "5logH0", and the reverse.
        priors = {
            name: prior
            for name, prior in options.priors.items()
            if prior and (name in new_priors or _get_parameter_name(name) not in new_names)
        }
        return TermsPosterior(options.terms, priors)

    def describe(self) -> dict[str, Any]:
        priors = {name: repr(prior) for name, prior in self.priors.items()}
        return {
            "options": {
                "priors": priors,
                "terms": [function.describe() for function in self._bound_functions],
            }
        }
