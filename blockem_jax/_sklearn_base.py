"""What the drop-ins for scikit-learn's estimators share."""

import inspect
import warnings
from typing import Any

import jax
import numpy as np
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import _check_sample_weight, validate_data

import blockem_jax as bem
from blockem_jax.data.arrays import Numbers
from blockem_jax.data.preparation.schema import Leeway
from blockem_jax.data.streams import DataLike
from blockem_jax.fitting.starts import Starter
from blockem_jax.programs.calls import program
from blockem_jax.solvers.status import has_failed

FAMILIES: dict[str, Any] = {
    "full": bem.Gaussian,
    "tied": bem.Gaussian,
    "diag": bem.DiagonalGaussian,
    "spherical": bem.SphericalGaussian,
}
FLOATS = [np.float64, np.float32]
# Word for word scikit-learn's, because people filter warnings by their text.
_NOT_CONVERGED = (
    "Best performing initialization did not converge. Try different init parameters, or increase "
    "max_iter, tol, or check for degenerate data."
)


class DropIn(mixture._base.BaseMixture):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = False
        return tags

    def fit_predict(
        self, X: DataLike, y: object = None, sample_weight: Numbers | None = None
    ) -> np.ndarray:
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def _warn_unless_converged(self) -> None:
        if not self.converged_ and self.max_iter > 0:
            # Filters may also name the module that scikit-learn warns from.
            origin = mixture.GaussianMixture.fit
            place = inspect.getfile(origin), origin.__code__.co_firstlineno, origin.__module__
            warnings.warn_explicit(_NOT_CONVERGED, ConvergenceWarning, *place)

    def _checked(
        self, X: DataLike, sample_weight: Numbers | None, first: bool
    ) -> tuple[np.ndarray, Any]:
        self._validate_params()
        x = validate_data(self, X, dtype=FLOATS, ensure_min_samples=1 + first, reset=first)
        if first:
            if len(x) < self.n_components:
                raise ValueError(
                    f"Expected n_samples >= n_components but got n_components = "
                    f"{self.n_components}, n_samples = {len(x)}"
                )
            self._check_parameters(x, xp=np)
        if sample_weight is None:
            return x, None
        return x, _check_sample_weight(sample_weight, x, dtype=x.dtype, ensure_non_negative=True)

    @property
    def _is_warm(self) -> bool:
        return self.warm_start and hasattr(self, "converged_")

    def _starter(self, x: np.ndarray, weights: np.ndarray | None) -> Starter:
        method = "random" if self.init_params.startswith("random") else "kmeans"
        family, chunk = FAMILIES[self.covariance_type], bem.Chunk(x, weights)
        options: dict[str, Any] = self._options | {"method": method}
        return Starter.of(family, chunk, self.n_components, False, Leeway.ALL, **options)

    def _report(self, now: bem.Round) -> None:
        if now.number % self.verbose_interval == 0:
            print(f"  Iteration {now.number}\t{now.seconds:.3f}s\tobjective {now.objective:.5f}")

    @property
    def _is_full(self) -> bool:
        return FAMILIES[self.covariance_type].is_full

    @property
    def _options(self) -> dict[str, Any]:
        floor = {"ridge": self.reg_covar} if self.reg_covar else {"min_variance": 0}
        return floor | {"tied": self.covariance_type == "tied"}

    def _inverse(self, spread: np.ndarray) -> np.ndarray:
        return np.linalg.inv(spread) if self._is_full else 1 / spread

    def _run(self, start: Any, x: np.ndarray, weights: Any, key: jax.Array, **options: Any) -> Any:
        """`fit`, whose failures are errors."""
        callback = self._report if self.verbose > 1 else None
        with warnings.catch_warnings(action="ignore", category=bem.ConvergenceWarning):
            result = bem.fit(
                start, x, self.solver, sample_weight=weights, key=key, callback=callback, **options
            )
        if self.verbose:
            print(repr(result))
        if result.status == bem.Status.INTERRUPTED:
            raise KeyboardInterrupt
        if has_failed(result.status):
            raise ValueError(f"Fitting the mixture model failed. {result.status.message}")
        return result

    @staticmethod
    def _has_converged(result: bem.Result) -> bool:
        return result.status not in (bem.Status.MAX_ROUNDS, bem.Status.NOT_STATIONARY)

    def _precision_root(self, spread: np.ndarray) -> np.ndarray:
        wide = spread.astype(float)
        root = np.linalg.cholesky(wide).mT if self._is_full else wide**0.5
        return self._inverse(root).astype(spread.dtype)


def next_key(random_state: np.random.RandomState) -> jax.Array:
    return _first_key(np.int32(random_state.randint(2**31)))


@program
def _first_key(seed: jax.Array) -> jax.Array:
    return jax.random.split(jax.random.key(seed), 1)[0]
