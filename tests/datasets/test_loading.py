"""Every family's data is loaded by one rule, and is unchanged by an export and reload."""

from dataclasses import replace

import numpy as np
import pytest

import fastladder as fl
from fastladder.ladder.data.hubble_flow import Reduction
from fastladder.ladder.data.schema import MagnitudeSystem, Parameter, Role

LOADERS = [fl.load, fl.load_type2, fl.load_supernovae, fl.load_lenses, fl.load_bao]


@pytest.mark.parametrize("load", LOADERS)
def test_dataset_name_takes_precedence_over_path(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Example").write_text("no data")
    assert repr(load("Example")) == repr(load("example"))
    with pytest.raises(fl.InputError, match="Example"):
        load("./Example")


@pytest.mark.parametrize("load", LOADERS)
def test_loader_rejects_unknown_name_or_path(load, tmp_path):
    for data in ("absent.csv", tmp_path):
        with pytest.raises(fl.InputError, match=r"neither a file nor a data set \(.*example"):
            load(data)
    with pytest.raises(fl.InputError, match="must be a name"):
        load({"redshift": [0.1]})


def test_load_suggests_closest_option():
    with pytest.raises(fl.InputError, match="Did you mean 'reddening'"):
        fl.load("example", redening=0.4)


@pytest.mark.parametrize("added", [[], ["mu_curv", Parameter("far", Role.DISTANCE, "n1")]])
def test_ladder_export_keeps_roles_band_and_reduction(small, tmp_path, added):
    ladder = replace(
        small, magnitude_system=MagnitudeSystem.V, reduction=Reduction(-0.5, 0.9, 0.04)
    )
    if added:
        generator = np.random.default_rng(0)
        ladder = ladder.with_columns({key: generator.random(len(small.y)) for key in added})
    reloaded = fl.load(fl.export(ladder, tmp_path))
    assert reloaded.tabular == (not added)
    assert reloaded.parameters == ladder.parameters
    assert (reloaded.magnitude_system, reloaded.reduction) == (MagnitudeSystem.V, (-0.5, 0.9, 0.04))
    assert reloaded.source.simulated


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('= "slope"', '= "slop"', "role of b_W.*Did you mean 'slope'"),
        ('system = "B"', 'system = "K"', "magnitude_system 'K'"),
        ("[roles]", "[reduction]\nq0 = nan\n[roles]", r"needs \|q0\| < 3"),
        ("[roles]", "[reduction]\nq = 1\n[roles]", "Did you mean 'q0'"),
    ],
)
def test_load_rejects_invalid_role_band_or_reduction(small, tmp_path, old, new, message):
    path = fl.export(replace(small, tabular=False), tmp_path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(fl.InputError, match=message):
        fl.load(path)


def test_type2_sample_round_trips(tmp_path):
    sample = fl.type2.simulate(8, 3)
    for data in (fl.export(sample, tmp_path), tmp_path):
        reloaded = fl.load_type2(data)
        assert (reloaded.fingerprint, reloaded.simulated) == (sample.fingerprint, True)


def test_supernovae_round_trip(tmp_path):
    binned = fl.simulate_cosmography(supernovae=20).supernovae
    sample = fl.simulate_cosmography(supernovae=60).supernovae
    sample = replace(sample, binned=binned, fiducial_magnitude=-19.35)
    reloaded = fl.load_supernovae(fl.export(sample, tmp_path).parent)
    assert (reloaded.fiducial_magnitude, reloaded.ladders) == (-19.35, sample.ladders)
    for old, new in (sample, reloaded), (binned, reloaded.binned):
        assert new.source.simulated
        np.testing.assert_allclose(new.to_table(), old.to_table())
        np.testing.assert_allclose(new.noise.matrix(), old.noise.matrix(), atol=1e-15)


def test_lenses_and_bao_round_trip_in_one_directory(tmp_path):
    lenses = fl.load_lenses("tdcosmo")
    bao = fl.load_bao("example")
    bao = replace(bao, covariance=bao.covariance + 1e-6)
    reloaded = fl.load_lenses(fl.export(lenses, tmp_path))
    pairs = [(lenses.time_delay, reloaded.time_delay), (lenses.lens, reloaded.lens)]
    for old, new in [*pairs, (bao, fl.load_bao(fl.export(bao, tmp_path)))]:
        assert new.source.simulated == old.source.simulated
        assert list(new.rows["name"]) == list(old.rows["name"])
        np.testing.assert_allclose(new.mean, old.mean)
        np.testing.assert_allclose(new.covariance, old.covariance)


def test_read_variants_parses_options(tmp_path):
    path = tmp_path / "variants.toml"
    path.write_text('[[variant]]\nName = "a"\nmax_period = 60\npriors = { H0 = "60:80" }\n')
    assert fl.read_variants(path) == {"a": {"max_period": 60, "priors": {"H0": fl.Range(60, 80)}}}
    path.write_text(path.read_text().replace("60:80", "60"))
    with pytest.raises(fl.InputError, match=r"variants\.toml, variant 1: priors.*H0"):
        fl.read_variants(path)


def test_export_rejects_model(small, tmp_path):
    with pytest.raises(fl.InputError, match="Model cannot be exported"):
        fl.export(fl.Model(small), tmp_path)


@pytest.mark.parametrize(
    ("load", "options"),
    [
        (fl.load, {"reddening": "0.4"}),
        (fl.load, {"zero_point_error": True}),
        (fl.load_type2, {"correlation": 2}),
        (fl.load_bao, {"fiducial": "147"}),
    ],
)
def test_loader_validates_option_values(load, options):
    with pytest.raises(fl.InputError, match=f"{next(iter(options))} must be"):
        load("example", **options)


def test_ladder_file_rejects_covariance_array(small, tmp_path):
    path = fl.export(replace(small, tabular=False), tmp_path)
    with pytest.raises(fl.InputError, match="covariance must be a file"):
        fl.load(path, covariance=np.ones(len(small.y)))
