"""Run the H0DN collaboration's own package on its route through Type Ia supernovae."""

import contextlib
import io
from importlib.resources import files

BASELINE_EXCLUSIONS = "*jagb*, *mira*, b25, SMC"
_FIXED_SETTINGS = {
    "host_data": "host_data.dat",
    "sn1a_calib": "sn1a_calib.dat",
    "sn1a_hf": "sn1a_hf_pp.dat",
    "sn1a_hf_cov": "sn1a_covar_pp.dat",
    "sn1a_vp": "2m++",
    "warn": "False",
}


def _make_exclusion_settings(*names):
    return {"host_exclude_list": ", ".join([BASELINE_EXCLUSIONS, *names])}


def _make_redshift_settings(low, high):
    return {"z_range_sn1a": "True", "zmin_hf": low, "zmax_hf": high}


# Our cuts of the baseline, and the package's settings that mean the same.
SELECTIONS = {
    "baseline": ({}, {}),
    "N4258 only": ({"anchors": ["n4258"]}, _make_exclusion_settings("LMC", "MW")),
    "LMC only": ({"anchors": ["lmc"]}, _make_exclusion_settings("N4258", "MW")),
    "MW only": ({"anchors": ["mw"]}, _make_exclusion_settings("N4258", "LMC")),
    "no LMC": ({"drop_anchors": ["lmc"]}, _make_exclusion_settings("LMC")),
    "no MW": ({"drop_anchors": ["mw"]}, _make_exclusion_settings("MW")),
    "no HST Cepheids": ({"drop": {"method": ["ceph_hst"]}}, _make_exclusion_settings("ceph_hst")),
    "no Cepheids": (
        {"drop": {"method": ["ceph_hst", "ceph_jwst"]}},
        _make_exclusion_settings("ceph*"),
    ),
    "no TRGB": ({"drop": {"method": ["trgb_hst", "trgb_jwst"]}}, _make_exclusion_settings("trgb*")),
    "no JWST": (
        {"drop": {"method": ["ceph_jwst", "trgb_jwst"]}},
        _make_exclusion_settings("*jwst"),
    ),
    "no CCHP": ({"drop": {"source": ["CCHP"]}}, _make_exclusion_settings("CCHP")),
    "no SH0ES JWST": ({"drop": {"source": ["SH0ES"]}}, _make_exclusion_settings("SH0ES")),
    "z above 0.03": ({"keep": {"redshift": [0.03, None]}}, _make_redshift_settings(0.03, 1)),
    "z below 0.06": ({"keep": {"redshift": [None, 0.06]}}, _make_redshift_settings(0.001, 0.06)),
    "no 2021pit": ({"drop_supernovae": ["2021pit"]}, {"calib_exclude": "2021pit"}),
    **{
        f"no {host}": ({"drop_hosts": [host]}, _make_exclusion_settings(host))
        for host in ("M101", "N1015", "N1365", "N3982", "N5584")
    },
}


def write_settings(path, changes):
    settings = {
        "datadir": files("h0_constrainer") / "data",
        **_FIXED_SETTINGS,
        **_make_exclusion_settings(),
        **changes,
    }
    path.write_text(
        "[DEFAULT]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items())
    )
    return path


def solve(path):
    """Return the best-fit H0 and its upper error."""
    from h0_constrainer.h0_constrainer.pipeline import H0DN_Pipeline

    pipeline = H0DN_Pipeline()
    with contextlib.redirect_stdout(io.StringIO()):
        settings = pipeline.read_config(str(path))
        equations = pipeline.build_equations(settings, pipeline.read_data(settings))
        result = pipeline.solve(equations)
    return result["h0_value"], result["h0_error"]
