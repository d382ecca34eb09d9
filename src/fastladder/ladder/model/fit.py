"""``LadderFit``: the result of fitting a ladder's model."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fastladder.errors import ConvergenceError, FastladderError, InputError, format_names
from fastladder.execution.threads import serial_blas
from fastladder.inference.fit import Fit, SummaryRow
from fastladder.ladder.components.cepheid_selection import compute_significance
from fastladder.ladder.components.expansion import compute_flow_moduli
from fastladder.ladder.data.schema import Role
from fastladder.ladder.model.base_fit import BaseLadderFit
from fastladder.ladder.model.likelihood import Likelihood
from fastladder.ladder.model.mocks import Mocks
from fastladder.ladder.model.rungs import (
    get_lower_rung_mask,
    tabulate_anchor_rung,
    tabulate_calibrator_rung,
    tabulate_flow_rung,
)
from fastladder.ladder.model.structure import Structure
from fastladder.linalg.covariance import find_nonzero_columns
from fastladder.validation import Floats

_POOR_FIT_P_VALUE = 1e-4  # the probability of a chi2 at least as large
_POOR_FIT_REDUCED_CHI2 = 1.1  # below this chi2 per degree of freedom, errors are within 5%


def format_goodness_of_fit_warning(model: Any, theta: Floats | None = None) -> str:
    """Return a warning if a ``Model`` without robust rows has far too large a chi2, else "".

    The chi2 is taken at ``theta``, or by default at the mode.
    """
    if model.resolved_options.robust and model.likelihood.noise.robust.any():
        return ""
    # A parameter with a normal prior brings a row of its own.
    dof = len(model.ladder.y) - np.count_nonzero(model.prior.precision == 0)
    chi2 = model.chi2(model.laplace.point if theta is None else theta)
    if (
        dof < 1
        or chi2 < _POOR_FIT_REDUCED_CHI2 * dof
        or special.chdtrc(dof, chi2) > _POOR_FIT_P_VALUE
    ):
        return ""
    return (
        f"Poor fit: chi2 = {chi2:.0f} for {dof} degrees of freedom, so neither H0 nor its error "
        "can be trusted. If outliers are the cause, use the robust fit."
    )


_BUILT_IN_FLOW_ROLES = (Role.H0, Role.SUPERNOVA_MAGNITUDE, Role.EXPANSION)


def list_user_flow_terms(likelihood: Likelihood) -> list[str]:
    """Return the names of a user's columns and Shifts on the supernovae's flow, and Terms of H0.

    With any of these, M_B alone does not calibrate another sample of supernovae.
    """
    ladder = likelihood.ladder
    flow = np.flatnonzero(ladder.supernova_flow_mask)
    columns = [ladder.parameters[column] for column in find_nonzero_columns(ladder.design[flow])]
    names = [parameter.name for parameter in columns if parameter.role not in _BUILT_IN_FLOW_ROLES]
    expansion = {
        parameter.name
        for parameter in likelihood.all_parameters
        if parameter.role is Role.EXPANSION
    }
    for mean in likelihood.contribution.nonlinear_means:
        if mean.columns[flow].nnz and not expansion.issuperset(mean.names):
            names += mean.names
    for function in likelihood.contribution.user_functions:
        if ladder.h0_parameter in function.user_function.parameters:
            names.append(function.user_function.compiled.name)
    return list(dict.fromkeys(names))


class LadderFit(BaseLadderFit, Fit):
    """The result of ``Model.fit``."""

    model: Any  # a ``Model``, which imports this class to make it

    @cached_property
    def significance(self) -> float | None:
        """The selection terms' Z, signed; for the hierarchical model, that of the per-host one."""
        if not self.model.selection_names:
            return None
        if self.model.structure is Structure.HIERARCHICAL:
            return self.model.variant(selection="host").fit(seed=self.seed).significance
        with serial_blas:
            return compute_significance(*self.solution.compute_moments(self.model.selection_names))

    @property
    def robust_rows(self) -> np.ndarray:
        """For each of ``model.ladder.rows``, whether its noise is heavy-tailed."""
        return self.model.likelihood.noise.robust.copy()

    def residuals(self) -> pd.DataFrame:
        """Return the ladder's rows with their residuals at the mode.

        ``observed`` minus ``predicted`` is the ``residual``; the prediction includes the selection
        term, given apart as ``selection``, and the fitted shared noise. ``sigma`` is the row's own
        error with any scatter. ``weight`` is the effective hyper-parameter of a ``robust`` row,
        min(1, sigma^2 / residual^2), and 1 for any other. Under Student's t it is
        min(1, (nu + 1) / (nu + residual^2 / sigma^2)). ``modulus`` is m - M_B, for the flow's
        supernovae with redshifts.
        """
        likelihood = self.model.likelihood
        ladder, system = likelihood.ladder, likelihood.system
        point = likelihood.coefficients(self.point)
        predicted = system.design @ point
        return ladder.rows.assign(
            observed=np.where(ladder.blinded_mask, np.nan, ladder.y),
            predicted=np.where(ladder.blinded_mask, np.nan, predicted),
            residual=ladder.y - predicted,
            sigma=np.sqrt(system.compute_independent_variances(point)),
            selection=likelihood.selection_design @ point[system.selection_slice],
            modulus=compute_flow_moduli(ladder, point),
            robust=likelihood.noise.robust,
            weight=system.compute_weights(ladder.y, point),
        )

    @cached_property
    def misfit(self) -> str:
        return format_goodness_of_fit_warning(self.model, self.point)

    @cached_property
    def _coefficients(self) -> Floats:
        """The coefficients of the ladder's columns at the mode, fixed ones included."""
        point = self.model.likelihood.coefficients(self.point)
        return np.asarray(point[: len(self.model.ladder.names)])

    def parameters(self) -> pd.DataFrame:
        """Return the ``role``, ``host`` and ``mode`` of every parameter, fixed ones included."""
        model = self.model
        parameters = (*model.likelihood.all_parameters, *model.likelihood.selection.host_parameters)
        rows = {parameter.name: (parameter.role.value, parameter.host) for parameter in parameters}
        table = pd.DataFrame.from_dict(rows, "index", columns=["role", "host"])
        fixed = pd.Series(model.likelihood.fixed, dtype=float)
        return table.assign(mode=self.mode.combine_first(fixed)).rename_axis("parameter")

    @cached_property
    def _lower_rung_result(self) -> LadderFit | FastladderError:
        """The fit without supernovae, or its error, so that each table and figure fails at once."""
        lower_rung_mask = get_lower_rung_mask(self.model.ladder)
        model = self.model.without_sample_components()
        if model is self.model and lower_rung_mask.all():
            return self
        try:
            # On one thread, since the caller's limit on them is not known here.
            fit: LadderFit = model.subset(lower_rung_mask).fit(seed=self.seed, threads=1)
        except (InputError, ConvergenceError) as error:
            return type(error)(f"The ladder cannot be fitted without supernovae. {error}")
        return fit

    def _get_fit_without_supernovae(self) -> LadderFit:
        if isinstance(self._lower_rung_result, FastladderError):
            raise self._lower_rung_result
        return self._lower_rung_result

    @serial_blas
    def host_distances(self, *, joint: bool = False) -> tuple[pd.Series, pd.DataFrame]:
        """Return the distance moduli by host and their covariance, with all else marginalised.

        They come from this model refitted without its supernovae and Hubble flow, as in Table 6 of
        Riess et al. (2022), so they can be compared with those or used to calibrate others.
        ``joint=True`` gives this fit's own, which the supernovae also constrain.
        """
        moduli = [
            modulus for modulus in self.model.ladder.parameters if modulus.role is Role.DISTANCE
        ]
        if not moduli:
            raise InputError("This ladder has no distance moduli: name those columns 'mu_...'.")
        if not joint:
            return self._get_fit_without_supernovae().host_distances(joint=True)
        is_free = np.array([modulus.name in self.model.names for modulus in moduli])
        names = [modulus.name for modulus in moduli if modulus.name in self.model.names]
        mean = self._coefficients[self.model.ladder.columns_of(Role.DISTANCE)]
        covariance = np.zeros((len(moduli), len(moduli)))
        if names:
            mean[is_free], covariance[np.ix_(is_free, is_free)] = self.solution.compute_moments(
                names
            )
        hosts = [modulus.host for modulus in moduli]
        return pd.Series(mean, hosts, name="modulus"), pd.DataFrame(covariance, hosts, hosts)

    def rungs(self) -> pd.DataFrame:
        """Return a row per anchor, calibrator and Hubble-flow row, as ``rung`` says.

        ``excess`` is the modulus that the row gives, less the ladder's, and ``error`` is the row's
        own. Anchors and calibrators are set against the fit without supernovae. A calibrator has
        its own ``modulus``, and the ``host_modulus`` and ``host_error`` of ``host_distances``. A
        row of the flow has the ``H0`` that it gives alone. Both have their ``route``.
        """
        ladder = self.model.ladder
        residuals = self.residuals()
        distances = self.host_distances()
        moduli = self.parameters().query(f"role == '{Role.DISTANCE.value}'")
        joint_moduli = moduli.set_index("host")["mode"]
        lower_fit = self._get_fit_without_supernovae()
        tables = {
            "anchor": tabulate_anchor_rung(lower_fit.model.ladder, lower_fit.residuals()),
            "calibrator": tabulate_calibrator_rung(ladder, residuals, joint_moduli, distances),
            "flow": tabulate_flow_rung(ladder, residuals, self._coefficients),
        }
        return pd.concat(tables, names=["rung"]).reset_index("rung").reset_index(drop=True)

    def simulate(self, n: int, seed: int = 0, start: int = 0, *, noise: str = "model") -> Floats:
        """Return posterior-predictive mocks ``start`` to ``start + n`` of the data, (n, rows).

        Robust rows get the model's own heavy-tailed noise, or ``noise="gaussian"``.
        """
        if noise not in self._mocks_by_noise:
            self._mocks_by_noise[noise] = Mocks(self, noise=noise)
        return self._mocks_by_noise[noise].draw(n, seed, start)

    @cached_property
    def _mocks_by_noise(self) -> dict[str, Mocks]:
        return {}

    def summarise_variant(self) -> SummaryRow:
        row = super().summarise_variant()
        notes = [row.pop("note"), self.misfit]
        if hosts := self.model.ladder.source.history.get("dropped_hosts"):
            notes.append(f"The cuts dropped {format_names(hosts, len(hosts))}.")
        notes += self.provenance.get("cautions", ())
        return {**row, "robust": int(self.robust_rows.sum()), "note": " ".join(filter(None, notes))}

    def statistics(self) -> dict[str, Any]:
        model = self.model
        statistics = {**super().statistics(), "chi2": self.chi2, "rows": len(model.ladder.y)}
        statistics["flow_terms"] = list_user_flow_terms(model.likelihood)
        if self.misfit:
            statistics["misfit"] = self.misfit
        if self.significance is not None:
            statistics["significance"] = self.significance
        if model.resolved_options.robust:
            statistics["robust_rows"] = self.provenance["robust_rows"]
            statistics["factor_rank"] = len(model.likelihood.noise.amplitudes)
        return statistics
