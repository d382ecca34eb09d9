"""The variants of a ladder's model that ``fl.variants`` fits by default."""

from fastladder.errors import InputError
from fastladder.inference.posterior import Changes
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind
from fastladder.options.base import merge_options
from fastladder.options.ladder import DISTRIBUTION_OPTIONS, Options


def make_noise_variants(student: float, clip: float) -> dict[str, Changes]:
    """Return the changes that give Gaussian, clipped, Student's t and hyper-parameter noise."""
    gaussian = {"robust": False, **dict.fromkeys(DISTRIBUTION_OPTIONS), "clip": None}
    return {
        "Gaussian": gaussian,
        f"clipped at {clip:g} sigma": {**gaussian, "clip": clip},
        f"Student's t ({student:g})": {**gaussian, "student": student},
        "hyper-parameters": {**gaussian, "robust": True},
    }


def _list_cut_variants(ladder: Ladder) -> dict[str, Changes]:
    rows = ladder.rows
    variants: dict[str, Changes] = {}
    anchors = rows["host"][ladder.scale_setting_mask].unique()
    if len(anchors) > 1:
        variants |= {f"anchor {host} only": {"anchors": [host]} for host in anchors}
    if len(anchors) > 2:
        variants |= {f"without anchor {host}": {"drop_anchors": [host]} for host in anchors}
    if "method" in rows:
        methods = rows["method"][ladder.get_row_mask(Kind.INDICATOR)].unique()
        variants |= {f"without {name}": {"drop": {"method": [name]}} for name in methods}
    if "period" in rows:
        variants["periods under 60 days"] = {"max_period": 60}
        variants["periods from 10 days"] = {"min_period": 10}
        variants["slope break at 10 days"] = {"period_break": 10}
    if "redshift" in rows:
        variants["redshifts from 0.03"] = {"keep": {"redshift": [0.03, None]}}
        variants["redshifts to 0.06"] = {"keep": {"redshift": [None, 0.06]}}
    return variants


def list_standard_variants(ladder: Ladder, options: Options) -> dict[str, Changes]:
    """Return, by name, the variants that ``ladder`` allows and that differ from ``options``."""
    variants = _list_cut_variants(ladder) | make_noise_variants(student=4, clip=3.3)
    if ladder.get_row_mask(Kind.CEPHEID).any():
        variants["no selection term"] = {"selection": None}
        variants["shared selection term"] = {"selection": "shared"}
        variants["selection term per host"] = {"selection": "host"}
    else:
        del variants["clipped at 3.3 sigma"]
    for prior in ("modulus", "volume"):
        if ladder.parallaxes is None:
            variants[f"{prior} prior"] = {"distance_prior": prior}
        else:
            changes = {"distance_prior": prior, "milky_way": "refit"}
            variants[f"{prior} prior, Milky Way refitted"] = changes
    return {
        name: changes for name, changes in variants.items() if _has_effect(ladder, options, changes)
    }


def _has_effect(ladder: Ladder, options: Options, changes: Changes) -> bool:
    if not changes.keys() <= vars(options).keys():  # a cut
        return True
    try:
        variant = ResolvedOptions.from_options(merge_options(options, changes), ladder)
    except InputError:  # the table of variants reports it in the variant's note
        return True
    return variant != ResolvedOptions.from_options(options, ladder)
