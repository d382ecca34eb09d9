"""PyTensor operations that call fastladder. Importing this module imports PyTensor."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import Apply, Op

from fastladder.inference.posterior import Posterior
from fastladder.samplers.unconstrained import Unconstrained


def _as_float64_vector(x: Any) -> Any:
    return pt.as_tensor_variable(x, ndim=1).astype("float64")


class DensityOp(Op):
    """A log-density, with its gradient as a second output so that one call computes both."""

    default_output = 0

    def __init__(self, value_and_gradient: Callable[[Any], Any]) -> None:
        self._value_and_gradient = value_and_gradient

    def make_node(self, x: Any) -> Any:
        x = _as_float64_vector(x)
        return Apply(self, [x], [pt.dscalar(), x.type()])

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        value, outputs[1][0] = self._value_and_gradient(inputs[0])
        outputs[0][0] = np.asarray(value)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        if not isinstance(cotangents[1].type, DisconnectedType):
            return [grad_not_implemented(self, 0, inputs[0], "It has no second derivative.")]
        return [cotangents[0] * outputs[1]]


class ReportOp(Op):
    """The map from unconstrained z to one scalar per parameter and derived quantity."""

    def __init__(self, model: Posterior, unconstrained: Unconstrained) -> None:
        self._model = model
        self._unconstrained = unconstrained
        self.names = list(model.reported(model.laplace.point))

    def make_node(self, z: Any) -> Any:
        return Apply(self, [_as_float64_vector(z)], [pt.dscalar() for _ in self.names])

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        columns = self._model.reported(self._unconstrained.constrain(inputs[0]))
        for output, value in zip(outputs, columns.values(), strict=True):
            output[0] = np.asarray(value)
