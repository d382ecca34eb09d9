"""Run the four posterior-predictive tests of Percival (2026)."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastladder.execution.job import BatchFunction
from fastladder.execution.runner import Execution
from fastladder.execution.threads import ProgressCallback, serial_blas
from fastladder.galaxies import LOCAL_HOSTS
from fastladder.ladder.components.cepheid_selection import build_selection_columns
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind
from fastladder.ladder.model.fit import LadderFit
from fastladder.ladder.model.mocks import Mocks, require_ladder_model
from fastladder.ladder.model.model import Model
from fastladder.ladder.predictive.estimators.base import Estimates
from fastladder.ladder.predictive.estimators.factory import build_estimator
from fastladder.ladder.predictive.null import NullTest, null_test
from fastladder.ladder.predictive.run import (
    EstimatorStatistic,
    MockStatistic,
    choose_batch_size,
    run_mocks,
)
from fastladder.validation import Floats, Mask, as_count

_BIN_COUNT = 24
_MAX_REPLICAS = 200_000


class Histogram(NamedTuple):
    """The counts of one class of magnitudes: observed, and the replicas' 2.5, 50 and 97.5%."""

    edges: Floats
    observed: Floats
    replicas: Floats


@dataclass(frozen=True, repr=False)
class Replication:
    """The results of tests 1 and 2 for one fit.

    Attributes
    ----------
    means
        A row per class of magnitudes: the ``observed`` mean, the replicas' ``mean`` and ``sd``, and
        the ``deviation`` in sd.
    chi2
        A row per replica: its chi-square (``replica``) and the ``data``'s, about the same draw.
    """

    means: pd.DataFrame
    histograms: dict[str, Histogram]
    chi2: pd.DataFrame

    def to_dict(self) -> dict[str, Any]:
        """Return the summary statistics as JSON values."""
        p_value = float((self.chi2["replica"] >= self.chi2["data"]).mean())
        chi2 = {**self.chi2.mean().to_dict(), "p_value": p_value}
        return {"magnitudes": self.means.to_dict("index"), "chi2": chi2}


@dataclass(frozen=True, repr=False)
class AmplitudeCheck:
    """Test 4: per-host selection parameters of the data and of replicas without selection.

    ``errors`` has each Cepheid's quoted error, and ``groups`` the name of its parameter.
    """

    observed: pd.Series
    replicas: pd.DataFrame
    groups: np.ndarray
    errors: Floats

    def corrections(self, s: pd.DataFrame) -> Floats:
        """Return the stars' inverse-variance mean of -s sigma, in mag, for each row of ``s``."""
        by_group = pd.Series(1 / self.errors).groupby(self.groups).sum()
        return -s[by_group.index].to_numpy() @ by_group.to_numpy() / np.sum(self.errors**-2)

    def to_dict(self) -> dict[str, Any]:
        """Return the summary statistics as JSON values."""
        observed = float(self.corrections(self.observed.to_frame().T)[0])
        replicas = self.corrections(self.replicas)
        return {
            "mean_correction": observed,
            "replica_sd": float(np.nanstd(replicas)),
            "replicas_larger": float(np.mean(~(replicas < observed))),
            "failures": int(np.isnan(replicas).sum()),
        }


@dataclass(frozen=True, repr=False)
class PredictiveChecks:
    """The result of ``predictive_checks``. ``replications`` has the keys "none" and "host".

    A ladder with no Cepheids that selection could act on has only "none", and no other tests.
    ``noise`` is that of the replications.
    """

    replications: dict[str, Replication]
    null: NullTest | None
    amplitude: AmplitudeCheck | None
    noise: str
    provenance: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Return the summary statistics as JSON values."""
        null = self.null.to_dict() if self.null else {}
        null.pop("provenance", None)
        return {
            "noise": self.noise,
            "replications": {name: part.to_dict() for name, part in self.replications.items()},
            "amplitude": self.amplitude.to_dict() if self.amplitude else None,
            "provenance": self.provenance,
            "null": null or None,
        }


def _classify_rows(ladder: Ladder) -> dict[str, Mask]:
    """Return a row mask for each non-empty class of magnitudes, without blinded rows."""
    cepheid_mask = ladder.get_row_mask(Kind.CEPHEID)
    supernova_mask = ladder.get_row_mask(Kind.SUPERNOVA)
    local_mask = ladder.rows["host"].isin(LOCAL_HOSTS).to_numpy()
    flow_mask = ladder.flow_mask
    masks = {
        "distant Cepheids": cepheid_mask & ~local_mask,
        "local Cepheids": cepheid_mask & local_mask,
        "host distances": ladder.get_row_mask(Kind.INDICATOR),
        "calibrator supernovae": supernova_mask & ~flow_mask,
        "Hubble-flow supernovae": supernova_mask & flow_mask,
    }
    other_mask = ladder.get_row_mask(Kind.CANDLE, Kind.DIRECT)
    for route in pd.unique(ladder.routes[other_mask]):
        route_mask = other_mask & (ladder.routes == route)
        masks[f"{route} calibrators"] = route_mask & ~flow_mask
        masks[f"{route} flow"] = route_mask & flow_mask
    unblinded = {name: mask & ~ladder.blinded_mask for name, mask in masks.items()}
    non_empty = {name: mask for name, mask in unblinded.items() if mask.any()}
    return non_empty or {"all rows": ~ladder.blinded_mask}


class _ReplicaStatistic(MockStatistic):
    """For each replica: its chi-square, the data's, and each class's mean and histogram."""

    def __init__(self, model: Model) -> None:
        self._y = model.ladder.y
        self.class_masks = _classify_rows(model.ladder)
        self.bin_edges = [
            np.histogram_bin_edges(self._y[mask], _BIN_COUNT) for mask in self.class_masks.values()
        ]
        likelihood = model.likelihood
        coefficients = likelihood.coefficients(model.laplace.point)
        scatter_variances = likelihood.system.compute_scatter_variances(coefficients)
        self._covariance = likelihood.noise.add_scatter(
            likelihood.noise.marginal, scatter_variances
        )

    def bind_mocks(self, mocks: Mocks) -> BatchFunction:
        return partial(self._evaluate_mocks, mocks)

    def estimate_cost(self, mocks: Mocks) -> int:
        return mocks.cost

    def summarise_magnitudes(self, data: Floats) -> Floats:
        """Return each class's mean and bin counts, shape (n, classes, 1 + bins)."""
        summary = np.empty((len(data), len(self.class_masks), 1 + _BIN_COUNT))
        for index, mask in enumerate(self.class_masks.values()):
            magnitudes, edges = data[:, mask], self.bin_edges[index]
            summary[:, index, 0] = magnitudes.mean(axis=1)
            summary[:, index, 1:] = [
                np.histogram(vector, _BIN_COUNT, (edges[0], edges[-1]))[0] for vector in magnitudes
            ]
        return summary

    def _evaluate_mocks(self, mocks: Mocks, count: int, seed: int, start: int) -> Floats:
        data, means = mocks.draw_with_mean(count, seed, start)
        chi2 = [
            np.vecdot(residuals.T, self._covariance.solve(residuals).T)
            for residuals in ((data - means).T, (self._y - means).T)
        ]
        return np.column_stack([*chi2, self.summarise_magnitudes(data).reshape(count, -1)])


def _run_replication(
    fit: LadderFit, count: int, seed: int, noise: str, execution: Execution
) -> Replication:
    statistic, mocks = _ReplicaStatistic(fit.model), Mocks(fit, noise=noise)
    execution = {**execution, "chunk": 4 * choose_batch_size(mocks)}
    values = run_mocks(statistic, mocks, execution, count=count, seed=seed)
    replicas = values[:, 2:].reshape(count, -1, 1 + _BIN_COUNT)
    observed = statistic.summarise_magnitudes(fit.model.ladder.y[None])[0]
    means = pd.DataFrame(
        {
            "observed": observed[:, 0],
            "mean": replicas[..., 0].mean(0),
            "sd": replicas[..., 0].std(0),
        },
        index=list(statistic.class_masks),
    )
    means["deviation"] = (means["observed"] - means["mean"]) / means["sd"]
    percentiles = np.percentile(replicas[..., 1:], [2.5, 50, 97.5], axis=0)
    histograms = {
        name: Histogram(statistic.bin_edges[index], observed[index, 1:], percentiles[:, index])
        for index, name in enumerate(statistic.class_masks)
    }
    return Replication(means, histograms, pd.DataFrame(values[:, :2], columns=["replica", "data"]))


def _run_amplitude_check(
    null_fit: LadderFit, per_host_fit: LadderFit, count: int, noise: str, threads: int | None
) -> AmplitudeCheck:
    model = per_host_fit.model
    names = model.selection_names
    statistic = EstimatorStatistic(build_estimator(model, names), Estimates.stack_parameters)
    mocks = Mocks(null_fit, noise=noise)
    values = run_mocks(statistic, mocks, {"threads": threads}, count=count, seed=null_fit.seed)
    stars = model.likelihood.selection_design.tocoo()
    replicas = pd.DataFrame(values, columns=names)
    return AmplitudeCheck(
        per_host_fit.mode[names], replicas, np.array(names)[stars.col], stars.data
    )


@serial_blas
def predictive_checks(
    model: Model,
    mocks: int = 100_000,
    seed: int = 0,
    *,
    replicas: int = 3000,
    amplitude_replicas: int = 100,
    noise: str | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> PredictiveChecks:
    """Compare the data with replicas: (1) magnitudes, (2) chi-square, (3) null test, (4) amplitude.

    Parameters
    ----------
    model
        Test 3 uses its selection terms, or a shared one if it has none.
    mocks, seed
        The number of mocks for test 3, and the seed of all tests.
    replicas
        The number for tests 1 and 2, both without selection and with per-host terms.
    amplitude_replicas
        The number for test 4.
    noise
        See ``Mocks``. By default tests 1 and 2 use the model's own noise, which they check, and
        tests 3 and 4 use the data's residuals.
    threads, progress
        See ``Execution``.

    Returns
    -------
    PredictiveChecks
    """
    likelihood = require_ladder_model(model, "A predictive check")
    replicas = as_count("replicas", replicas, 2, _MAX_REPLICAS)
    amplitude_replicas = as_count("amplitude_replicas", amplitude_replicas, 2, _MAX_REPLICAS)

    def fit_model(variant: Model) -> LadderFit:
        return variant.fit(seed=seed, threads=threads, progress=progress)

    null, amplitude = None, None
    if likelihood.selection_names or model.ladder.get_cached(build_selection_columns).distant_count:
        tested_model = model if likelihood.selection_names else model.variant(selection="shared")
        null = null_test(tested_model, mocks, seed, threads, noise=noise, progress=progress)
        null_fit = null.baseline
        if model.options.clip:  # the other tests use the retained rows
            model = model.with_data(model.ladder.y)
            null_fit = fit_model(model.variant(selection=None))
        fits = {"none": null_fit, "host": fit_model(model.variant(selection="host"))}
        amplitude = _run_amplitude_check(
            null_fit, fits["host"], amplitude_replicas, noise or "residuals", threads
        )
    else:
        fits = {"none": fit_model(model)}
    replica_noise = (noise or "model") if likelihood.noise.robust.any() else "gaussian"
    execution: Execution = {"threads": threads, "progress": progress}
    replications = {
        name: _run_replication(fit, replicas, seed, noise or "model", execution)
        for name, fit in fits.items()
    }
    provenance = null.provenance if null else fits["none"].provenance
    return PredictiveChecks(replications, null, amplitude, replica_noise, provenance)
