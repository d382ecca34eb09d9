"""``Posterior``, the base class of every model: a ``Target`` that can be fitted and compared."""

import warnings
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from inspect import signature
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fastladder.errors import InputError, format_names, require_choice
from fastladder.execution.threads import ProgressCallback, resolve_thread_count
from fastladder.inference.base_fit import format_mismatch_note
from fastladder.inference.chains import Chains
from fastladder.inference.closed_form import ClosedForm
from fastladder.inference.draw_validation import find_mismatched_parameters, require_balanced_modes
from fastladder.inference.ensemble import sample_with_emcee
from fastladder.inference.evidence import Evidence, compute_normal_evidence
from fastladder.inference.external_draws import EnsembleSampler, get_sampler_name, to_chain_array
from fastladder.inference.fit import Fit
from fastladder.inference.importance import ParameterRoles, sample_by_importance
from fastladder.inference.nuts import MAX_VALUES, sample_with_nuts
from fastladder.inference.sampling import SamplingSettings
from fastladder.inference.target import Target
from fastladder.validation import as_count, as_seed

type Changes = Mapping[str, Any]  # options of the model, and cuts of its data

SAMPLERS = ("auto", "nuts", "emcee")


# Without a check, an override under one of these former names would be ignored.
_RENAMED_HOOKS = frozendict(
    _likelihood_terms="_build_likelihood_terms",
    _guess="_compute_initial_estimate",
    _candidates="_propose_mode_starts",
)


class ComparisonInfo(NamedTuple):
    """The properties of a model's priors that ``compare`` needs.

    Attributes
    ----------
    prior_row_count
        The number of priors that the chi-square counts as further rows.
    latent_indices
        The indices of the parameters that are correlated noise of the rows, with normal priors.
    default_range_names
        The parameters whose prior is an arbitrary wide range that the user did not choose.
    """

    prior_row_count: int = 0
    latent_indices: Sequence[int] = ()
    default_range_names: Collection[str] = ()


class Posterior[FitType: Fit](Target):
    """A model of any family: a ``Target`` whose ``fit`` returns a fit of class ``_fit_type``."""

    _fit_type: type[FitType]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        renames = [
            f"{old_name} to {new_name}"
            for old_name, new_name in _RENAMED_HOOKS.items()
            if old_name in vars(cls) and new_name not in vars(cls)
        ]
        if renames:
            raise InputError(
                f"{cls.__name__} defines methods that Posterior no longer calls. Rename "
                f"{format_names(renames)}."
            )

    @property
    @abstractmethod
    def data_fingerprint(self) -> str:
        """A digest of the measurements whose probability the likelihood is.

        It must be equal for two models exactly when their likelihoods can be compared: it
        covers the observed values, and not the priors or the parameters. ``compare`` rejects
        models whose fingerprints differ.
        """

    def match_covariate_noise(self, models: Collection[object]) -> Self:
        """Return this model with any noise of covariates that one of ``models`` accounts for."""
        return self

    def get_comparison_info(self) -> ComparisonInfo:
        """Return the properties of the priors that ``compare`` needs.

        The default suits a model whose ranges are all deliberate and independent of the data.
        """
        return ComparisonInfo()

    def get_standard_variants(self) -> Mapping[str, Changes | Posterior]:
        """Return the variants that ``fl.variants`` fits by default, by name."""
        raise self.make_unsupported_error("standard variants: name your own")

    def apply_changes(self, changes: Changes) -> Posterior:
        """Return the variant of this model for one entry of ``fl.variants``.

        Whatever ``changes`` does not name is kept. An unknown key raises ``UnknownNameError``.
        The default passes arguments of the constructor to ``variant``; a family whose data can
        be cut overrides it.
        """
        for name in changes:
            require_choice("option", name, signature(type(self)).parameters)
        return self.variant(**changes)

    def closed_form(self) -> ClosedForm | None:
        """Return the exact posterior, or None if there is none."""
        return None

    def _get_importance_roles(self) -> ParameterRoles | None:
        """Return the parameters' roles if importance resampling suits this posterior."""
        return None

    def compute_exact_evidence(self) -> Evidence | None:
        """Return the evidence if it can be computed without draws, else None."""
        exact = self.closed_form()
        if exact is None or len(exact.weights) > 1:
            return None
        return compute_normal_evidence(self, exact.means[0], exact.covariance_sqrt)

    @cached_property
    def log_evidence(self) -> float:
        """The exact natural log of the likelihood's integral over the prior.

        It depends on the prior's ranges; ``compare`` gives models common ones.
        """
        exact = self.compute_exact_evidence()
        if exact is None:
            raise self.make_unsupported_error(
                "exact evidence, which needs Gaussian rows and a linear mean: fastladder.compare "
                "estimates it from draws, as does a nested sampler"
            )
        return exact.log

    def fit(
        self,
        draws: int = 10_000,
        seed: int = 0,
        threads: int | None = None,
        *,
        sampler: str = "auto",
        min_ess: int = 0,
        progress: ProgressCallback | None = None,
    ) -> FitType:
        """Return the posterior: in closed form if there is one, else sampled.

        Parameters
        ----------
        draws
            The number of draws to keep. A sampled run is extended until every R-hat is under 1.01
            and every effective sample size over 400, or else raises ``ConvergenceError``.
        seed
            With the model, it determines every number, for any value of ``threads``.
        threads
            The maximum number of threads. Default: every available core, up to one per chain.
        sampler
            "auto" uses the fastest valid method: a closed form, else importance resampling for a
            well-conditioned Type II-P posterior, else four NUTS chains. "nuts" skips importance
            resampling. "emcee" always samples, with each walker as a chain.
        min_ess
            The minimum effective sample size of H0.
        progress
            Called periodically with the stage, the work done and the total work.

        Returns
        -------
        Fit
            An instance of this family's class of fits.
        """
        require_choice("sampler", sampler, SAMPLERS)
        draws = as_count("draws", draws, maximum=MAX_VALUES // self.ndim)
        min_ess = as_count("min_ess", min_ess, 0, MAX_VALUES // (2 * self.ndim))
        seed = as_seed(seed)
        settings = SamplingSettings(draws, min_ess, seed, resolve_thread_count(threads), progress)
        try:
            solution = self._solve_posterior(sampler, settings)
        finally:
            self._raise_deferred_errors()
        return self._fit_type(self, solution, draws, seed)

    def _solve_posterior(self, sampler: str, settings: SamplingSettings) -> ClosedForm | Chains:
        if sampler == "emcee":
            return sample_with_emcee(self, settings)
        solution: ClosedForm | Chains | None = self.closed_form()
        if solution is None and sampler == "auto" and not self.modes.is_multimodal:
            roles = self._get_importance_roles()
            solution = None if roles is None else sample_by_importance(self, settings, roles)
        return solution or sample_with_nuts(self, settings)

    def fit_from_draws(
        self,
        draws: ArrayLike | EnsembleSampler,
        method: str | None = None,
        seed: int = 0,
        *,
        discard: int = 0,
        thin: int = 1,
        chain_axis: int | None = None,
    ) -> FitType:
        """Return a ``Fit`` of an external sampler's equally weighted draws of theta.

        Draws that do not follow this model's density, for example because a term was added to it,
        give a warning and a fit with ``departures``, whose mode, chi2 and residuals are at the
        draws' mean. Convergence is reported by the summary, and not enforced.

        Parameters
        ----------
        draws
            A sampler of emcee or zeus, or an emcee backend. Otherwise an array of shape
            (chains, draws, ndim), or (draws, ndim) for one chain.
        method, seed
            The sampler's name and seed, which are recorded. Default: the sampler's package.
        discard, thin
            Omit the first ``discard`` draws of each chain, and then keep one draw in ``thin``.
        chain_axis
            The axis of a three-dimensional array that indexes the chains: 0, or 1 for the result
            of emcee's ``get_chain()``. Default: 0, provided that the draws do not suggest 1.

        Raises
        ------
        InputError
            If the array's axes are ambiguous, or if it interleaves several chains.
        ConvergenceError
            If the draws hold separated modes in the wrong proportions.
        """
        theta = to_chain_array(draws, self.ndim, discard, thin, chain_axis)
        method = method or get_sampler_name(draws)
        outside = ((theta < self.prior.lower) | (theta > self.prior.upper)).reshape(-1, self.ndim)
        if outside.any():
            names = np.array(self.names)[outside.any(axis=0)]
            raise InputError(
                f"Draws of {format_names(names)} lie outside the model's bounds. Pass theta "
                "itself, in the order of model.names."
            )
        chains = Chains.from_columns(self.reported(theta), method)
        fit = self._fit_type(self, chains, chains.pooled_draws.shape[1], as_seed(seed))
        points = theta.reshape(-1, self.ndim)
        fit.departures = find_mismatched_parameters(
            self, points, chains.diagnostics["ess"].fillna(1.0).min()
        )
        if fit.departures:
            warnings.warn(format_mismatch_note(fit.departures), stacklevel=2)
        else:
            require_balanced_modes(self, points, method)
        self._raise_deferred_errors()
        return fit
