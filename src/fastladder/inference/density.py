"""Make a compiled log-density callable from Python, and from a user's Numba code.

In compiled code a model is a counted reference to itself, as an array is, with the address of its
``DensityHandles``. All models share one Numba type, so a user's function is compiled only once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.extending import (
    NativeValue,
    box,
    make_attribute_wrapper,
    models,
    overload_attribute,
    overload_method,
    register_model,
    unbox,
)
from numpy.typing import ArrayLike

from fastladder.errors import InputError
from fastladder.validation import Floats, as_floats, select_by_names
from fastladder_kernels import evaluation
from fastladder_kernels.cache import SOURCE_VERSION, hash_files
from fastladder_kernels.density import Density
from fastladder_kernels.evaluation import compute_value, differentiate_point, evaluate_point
from fastladder_kernels.runtime.compilation import compile_inline
from fastladder_kernels.runtime.memory import (
    INTEGER_POINTER,
    Array,
    Pointer,
    as_float_pointer,
    as_integer_pointer,
    get_pointer,
)

_ARRAY, _FLOAT64 = np.ndarray, np.dtype(np.float64)
_FLOATS_PER_CALL = 10**8


def as_points(name: str, theta: ArrayLike, ndim: int, names: Sequence[str] = ()) -> Floats:
    """Return ``theta`` as floats of shape (ndim,) or (n, ndim); an error calls it ``name``.

    A labelled ``theta`` is read by the parameters' ``names``.
    """
    points = as_floats(name, select_by_names(name, theta, names))
    if points.ndim not in (1, 2) or points.shape[-1] != ndim:
        raise InputError(f"{name} must have shape ({ndim},) or (n, {ndim}), not {points.shape}.")
    return points


def _count_floats(density: Density) -> int:
    """Estimate the number of floats that one evaluation of ``density`` reads."""
    size = 1
    for term in density.terms:
        size += len(term.floats)
        if term.inner:
            size += _count_floats(term.inner)
        if term.vector_functions:
            size += sum(len(function.floats) for function in term.vector_functions.functions)
    return size


class LogDensity(Density):
    """A ``Density`` with Python methods.

    Its bound methods pickle with only the kernels' data, so messages to workers stay small.
    """

    def __init__(self, *arguments: Any, names: Sequence[str] = ()) -> None:
        super().__init__(*arguments)
        self._names = tuple(names)
        self._shape = (self.ndim,)
        self._batch_size = max(1, _FLOATS_PER_CALL // _count_floats(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"_names": self._names}

    def _split_batches(self, count: int) -> list[slice]:
        """Split ``count`` points into batches, between which Ctrl-C is handled."""
        return [
            slice(first, first + self._batch_size) for first in range(0, count, self._batch_size)
        ]

    def evaluate(self, theta: Any) -> Any:
        """Return a float for ``theta`` (ndim,), or (n,) for (n, ndim); -inf outside the support."""
        # The common call skips conversion, which costs as much as a Gaussian likelihood.
        if type(theta) is _ARRAY and theta.dtype is _FLOAT64 and theta.shape == self._shape:
            return compute_value(self.handle, theta)
        points = as_points("theta", theta, self.ndim, self._names)
        if points.ndim == 1:
            return compute_value(self.handle, points)
        values = np.empty(len(points))
        for batch in self._split_batches(len(points)):
            evaluation.evaluate_batch(self, points[batch], values[batch])
        return values

    def evaluate_with_gradient(self, theta: Any) -> tuple[Any, Floats]:
        """Return the value, and a gradient of ``theta``'s shape that is zero where that is -inf."""
        if not (type(theta) is _ARRAY and theta.dtype is _FLOAT64 and theta.shape == self._shape):
            theta = as_points("theta", theta, self.ndim, self._names)
        gradient = np.empty(theta.shape)
        if theta.ndim == 1:
            return evaluation.compute_value_and_gradient(self.handle, theta, gradient), gradient
        values = np.empty(len(theta))
        for batch in self._split_batches(len(theta)):
            evaluation.compute_values_and_gradients(
                self.handle, theta[batch], values[batch], gradient[batch]
            )
        return values, gradient


_LIKELIHOOD, _PRIOR, _POSTERIOR = range(3)
_retained_models: list[Any] = []  # compiled code that names a global model may outlive it


class DensityHandles:
    """The handles of a model's likelihood, prior and posterior, in memory that kernels can read."""

    def __init__(self, *densities: Density) -> None:
        self._densities = densities
        self._table = np.array([density.handle for density in densities], dtype=np.int64)
        self.address: int = self._table.ctypes.data


class PosteriorType(types.Type):
    """The Numba type of every model."""

    def __init__(self) -> None:
        # A user's cached function inlines this code. A new type name makes Numba recompile it.
        super().__init__(name=f"fastladder.Posterior[{SOURCE_VERSION}{hash_files([__file__])}]")


POSTERIOR_TYPE = PosteriorType()


@register_model(PosteriorType)
class _PosteriorDataModel(models.StructModel):
    def __init__(self, manager: Any, numba_type: PosteriorType) -> None:
        fields = [
            ("meminfo", types.MemInfoPointer(types.voidptr)),  # owns a reference to the parent
            ("parent", types.pyobject),
            ("table", INTEGER_POINTER),
        ]
        super().__init__(manager, numba_type, fields)


make_attribute_wrapper(PosteriorType, "table", "_table")


@unbox(PosteriorType)
def _unbox_posterior(numba_type: PosteriorType, model: Any, c: Any) -> Any:
    native = cgutils.create_struct_proxy(numba_type)(c.context, c.builder)
    handles = c.pyapi.object_getattr_string(model, "_handles")
    with cgutils.if_likely(c.builder, cgutils.is_not_null(c.builder, handles)):
        address_object = c.pyapi.object_getattr_string(handles, "address")
        address = c.pyapi.long_as_voidptr(address_object)
        c.pyapi.decref(address_object)
        c.pyapi.decref(handles)
        native.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(address, model)
        native.parent = model
        native.table = c.builder.bitcast(address, native.table.type)
    return NativeValue(native._getvalue(), is_error=cgutils.is_null(c.builder, handles))


@box(PosteriorType)
def _box_posterior(numba_type: PosteriorType, value: Any, c: Any) -> Any:
    model = cgutils.create_struct_proxy(numba_type)(c.context, c.builder, value).parent
    c.pyapi.incref(model)
    c.context.nrt.decref(c.builder, numba_type, value)  # boxing consumes the native reference
    return model


@lower_constant(PosteriorType)
def _lower_posterior_constant(
    context: Any, builder: Any, numba_type: PosteriorType, model: Any
) -> Any:
    _retained_models.append(model)
    native = cgutils.create_struct_proxy(numba_type)(context, builder)
    # Numba will not cache a function that holds a dynamic address, which dies with the process.
    native.parent = context.add_dynamic_addr(builder, id(model), info="fastladder model")
    address = context.add_dynamic_addr(builder, model._handles.address, info="fastladder handles")
    native.table = builder.bitcast(address, native.table.type)
    return native._getvalue()


@compile_inline
def _get_handle(table: Pointer, density: int, theta: Array) -> int:
    handle = table[density]
    if len(theta) != as_integer_pointer(handle)[0]:
        raise ValueError("theta must have shape (model.ndim,).")
    return handle


def _require_vector_argument(theta: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    if not (isinstance(theta, types.Array) and theta.ndim == 1):
        raise TypingError(f"In compiled code, theta must be a vector, not {theta}.")
    return function


# Numba compares these functions' signatures, annotations included, so they have none.


def _register_density_methods(name: str, density: int) -> None:
    @overload_method(PosteriorType, name)
    def _overload_value(model, theta):  # type: ignore[no-untyped-def]
        def evaluate(model, theta):  # type: ignore[no-untyped-def]
            return evaluate_point(
                _get_handle(model._table, density, theta), theta, as_float_pointer(0)
            )

        return _require_vector_argument(theta, evaluate)

    @overload_method(PosteriorType, f"{name}_and_gradient")
    def _overload_value_and_gradient(model, theta):  # type: ignore[no-untyped-def]
        def compute_value_and_gradient(model, theta):  # type: ignore[no-untyped-def]
            handle = _get_handle(model._table, density, theta)
            gradient = np.empty(len(theta))
            return differentiate_point(handle, theta, get_pointer(gradient, 0)), gradient

        return _require_vector_argument(theta, compute_value_and_gradient)


_register_density_methods("log_likelihood", _LIKELIHOOD)
_register_density_methods("log_prior", _PRIOR)
_register_density_methods("log_posterior", _POSTERIOR)


@overload_attribute(PosteriorType, "ndim")
def _get_ndim(model):  # type: ignore[no-untyped-def]
    return lambda model: as_integer_pointer(model._table[_PRIOR])[0]
