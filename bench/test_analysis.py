"""Leave-one-out fits, robust fits with full-rank covariances, and tables of variants."""

import time

import numpy as np
import pytest
from astropy.io import fits
from scipy import linalg

import fastladder as fl
from peers import fit_dense
from reference import h0dn_peer
from reference.perturbed_covariance import PERTURBATIONS, build_perturbed_covariance
from timing import Runner


def test_leave_one_host_out(r22, compare_speed, is_untimed):
    """Both start from the full fit and a factorised covariance. The peer also gets its inverse."""
    y, design, covariance = r22.y, r22.design.toarray(), r22.covariance.matrix()
    model = fl.Model(r22)
    hosts = fl.leave_one_out(model).index
    refitted_hosts = hosts[
        : 1 if is_untimed else 3
    ]  # refitting is slow, and costs much the same for each
    labels = r22.rows["host"].to_numpy()
    precision = r22.covariance.solve(np.eye(len(y)))
    augmented_design = np.column_stack([design, y - design @ model.laplace.point])

    def downdate():
        weighted = r22.covariance.solve(augmented_design)
        gram = augmented_design.T @ weighted
        shifts = []
        for host in hosts:
            removed_indices = np.flatnonzero(labels == host)
            cholesky_factor = linalg.cholesky(
                precision[np.ix_(removed_indices, removed_indices)], lower=True, check_finite=False
            )
            whitened = linalg.solve_triangular(
                cholesky_factor, weighted[removed_indices], lower=True, check_finite=False
            )
            downdated = gram - whitened.T @ whitened
            host_column = r22.names.index(f"mu_{host}")
            downdated[host_column, host_column] = 1.0
            shifts.append(np.linalg.solve(downdated[:-1, :-1], downdated[:-1, -1])[-1])
        return 10 ** ((model.laplace.point[-1] + np.array(shifts)) / 5)

    def refit(host):
        keep = labels != host
        columns = design[keep][:, np.not_equal(r22.names, f"mu_{host}")]
        return 10 ** (fit_dense(y[keep], columns, covariance[np.ix_(keep, keep)])[0][-1] / 5)

    compare_speed(
        "R22 without each of its 37 hosts",
        Runner("fastladder", lambda: fl.leave_one_out(model), lambda table: table["H0"][hosts]),
        Runner("NumPy, from the same factors", downdate, target=2, speedup_source="algebra"),
        Runner(
            "SciPy Cholesky for each",
            lambda: list(map(refit, refitted_hosts)),
            lambda shifts: np.r_[shifts, downdate()[len(refitted_hosts) :]],
            work_units=len(refitted_hosts) / len(hosts),
            speedup_source="algebra",
        ),
        unit="table",
    )


@pytest.mark.parametrize("analysis", [fl.leave_one_out, fl.influence], ids=lambda f: f.__name__)
def test_robust_analyses_at_ten_times_the_size(compare_speed, is_untimed, analysis):
    size = {"hosts": 4, "cepheids": 313} if is_untimed else {"hosts": 370, "cepheids": 31_300}
    ladder = fl.simulate_ladder(outliers=0.02, **size)
    options = {"draws": 0} if analysis is fl.leave_one_out else {}  # the shifts, with no sampling
    compare_speed(
        f"Robust {analysis.__name__}, ten times the size",
        Runner("fastladder", lambda: analysis(fl.Model(ladder, robust=True), **options)),
        limit=10,
    )


@pytest.mark.parametrize("kind", PERTURBATIONS)
def test_perturbed_covariance(r22, measure, is_untimed, tmp_path, kind):
    """Time a fit from a FITS file in the release's layout, with the kernels already compiled."""
    if is_untimed and kind != "weak":
        pytest.skip("one matrix shows that this runs")
    path = tmp_path / f"{kind}.fits"
    dummy = np.flatnonzero(r22.rows["name"] == "zero_point")[0]  # the release has one more row
    matrix = np.insert(
        np.insert(build_perturbed_covariance(r22, kind), dummy, 0, axis=0), dummy, 0, axis=1
    )
    matrix[dummy, dummy] = 1.0
    fits.writeto(path, matrix)
    if not is_untimed:
        fl.influence(fl.Model(r22, robust=True).fit(1000).model)

    start_time = time.perf_counter()
    ladder = fl.load("r22", covariance=path)
    fit = fl.Model(ladder, robust=True, selection="shared").fit(1000 if is_untimed else 10_000)
    fit_time = time.perf_counter()
    fl.error_budget(fit)
    for by in ("anchor", "host", "supernova"):
        fl.leave_one_out(fit.model, by, draws=0)
    fl.influence(fit.model)
    end_time = time.perf_counter()
    path.unlink()

    assert fit.robust_rows[ladder.star_mask].sum() == 3130
    measure(
        f"Robust R22 with selection, from the file; matrix: {kind}", fit_time - start_time, "s", 5
    )
    measure(
        f"That fit, its error budget and leave-one-out fits; matrix: {kind}",
        end_time - start_time,
        "s",
        30,
    )


@pytest.mark.public_data("h0dn")
def test_h0dn_variants(compare_speed, is_untimed, tmp_path):
    """Both sides read their files for every variant, because the package cannot cache them."""
    selections = dict(list(h0dn_peer.SELECTIONS.items())[: 2 if is_untimed else None])
    paths = [
        h0dn_peer.write_settings(tmp_path / f"{name}.ini", settings)
        for name, (_, settings) in selections.items()
    ]

    def fit_variants():
        ladders = (fl.load("h0dn").select(**cuts) for cuts, _ in selections.values())
        return [fl.Model(ladder).fit().h0.q50 for ladder in ladders]

    compare_speed(
        "20 variants of H0DN, files read for each",
        Runner("fastladder", fit_variants),
        Runner(
            "h0dn",
            lambda: [h0dn_peer.solve(path)[0] for path in paths],
            target=2,
            speedup_source="algebra",
        ),
        unit="table",
        atol=0.005,
    )
