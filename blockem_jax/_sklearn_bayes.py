"""A drop-in for scikit-learn's `BayesianGaussianMixture`."""

import math
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn import mixture
from sklearn.utils import check_random_state

import blockem_jax as bem
from blockem_jax._sklearn_base import FAMILIES, DropIn, next_key
from blockem_jax.data.arrays import Numbers
from blockem_jax.data.streams import DataLike
from blockem_jax.solvers.base import Solver


class BayesianGaussianMixture(DropIn, mixture.BayesianGaussianMixture):
    """`sklearn.mixture.BayesianGaussianMixture`, fitted as a `VariationalMixture`.

    It adds `sample_weight`, and the parameter `solver`: any blockem_jax solver but `BlockEM`.
    `EM()` runs scikit-learn's own iteration.
    """

    _parameter_constraints: ClassVar = mixture.BayesianGaussianMixture._parameter_constraints | {
        "solver": [Solver, None]
    }

    def __init__(
        self,
        *,
        n_components: int = 1,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float = 1e-6,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Numbers | None = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Numbers | None = None,
        random_state: int | np.random.RandomState | None = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        solver: Solver | None = None,
    ) -> None:
        # scikit-learn's constructors only store their arguments.
        self.__dict__.update({k: v for k, v in locals().items() if k not in ("self", "__class__")})

    def fit(self, X: DataLike, y: object = None, sample_weight: Numbers | None = None) -> Self:
        x, weights = self._checked(X, sample_weight, first=True)
        total = len(x) if weights is None else float(np.sum(weights, dtype=float))
        if weights is not None:
            self._weigh_priors(x, weights, total)
        random_state = check_random_state(self.random_state)
        with jax.enable_x64(x.dtype == np.float64):
            starter = None if self._is_warm else self._starter(x, weights)
            results = []
            for _ in range(1 if starter is None else self.n_init):
                key = next_key(random_state)
                if starter is None:
                    start = self._posterior(x.dtype)
                else:
                    found = jax.device_get(starter.form.restored(starter.start(key)))
                    spread = getattr(found.components, found.components.spread_name)
                    start = self._model(
                        total * found.weights, found.components.mean, spread, x.dtype
                    )
                options = {"max_rounds": self.max_iter, "tol": bem.Change(self.tol / total)}
                results.append(self._run(start, x, weights, key, **options))
            self._keep(jax.device_get(bem.best(results)), total)
        self._warn_unless_converged()
        return self

    @property
    def model_(self) -> bem.VariationalMixture:
        """The fit as a blockem_jax `VariationalMixture`."""
        return self._posterior(self.means_.dtype)

    def _posterior(self, dtype: np.dtype) -> bem.VariationalMixture:
        counts = np.maximum(self.mean_precision_ - self.mean_precision_prior_, 0)
        return self._model(counts, self.means_, self.covariances_, dtype)

    def _model(self, counts: Any, means: Any, spread: Any, dtype: np.dtype) -> Any:
        means, spread = np.asarray(means, dtype), np.asarray(spread, dtype)
        family = FAMILIES[self.covariance_type](
            means, spread, min_variance=0, tied=self.covariance_type == "tied"
        )
        prior = bem.NormalInverseWishart(
            self.mean_prior_,
            self.mean_precision_prior_,
            self.degrees_of_freedom_prior_,
            self.covariance_prior_,
        )
        return bem.VariationalMixture(
            counts,
            family,
            prior,
            self.weight_concentration_prior_,
            process=self.weight_concentration_prior_type == "dirichlet_process",
            ridge=self.reg_covar or None,
        )

    def _weigh_priors(self, x: np.ndarray, weights: np.ndarray, total: float) -> None:
        """The defaults that scikit-learn takes from the data, as if rows were repeated."""
        if self.mean_prior is None:
            self.mean_prior_ = np.average(x, axis=0, weights=weights)
        if self.covariance_prior is None:
            own = np.atleast_2d(np.cov(x.T, aweights=weights, ddof=0))
            own *= total / (total - 1) if total >= 2 else 1
            narrower = {"diag": np.diag(own), "spherical": np.diag(own).mean()}
            self.covariance_prior_ = narrower.get(self.covariance_type, own)

    def _keep(self, result: bem.Result, total: float) -> None:
        model, is_tied = result.model, self.covariance_type == "tied"
        counts, means = np.array(model.counts), np.array(model.components.mean)
        spread = np.array(getattr(model.components, model.components.spread_name))
        self._estimate_weights(counts)
        self._set_parameters(
            (
                self.weight_concentration_,
                self.mean_precision_prior_ + counts,
                means,
                self.degrees_of_freedom_prior_ + (counts.mean() if is_tied else counts),
                spread := spread[0] if is_tied else spread,
                self._precision_root(spread),
            )
        )
        # scikit-learn's bound is a total, without the constant of the density.
        constant = means.shape[1] * math.log(2 * math.pi) / 2
        self.lower_bounds_ = (total * (np.float64(result.history.objective) + constant)).tolist()
        self.lower_bound_ = total * (float(result.objective) + constant)
        self.n_iter_, self.converged_ = int(result.rounds), self._has_converged(result)
