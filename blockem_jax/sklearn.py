"""A drop-in for scikit-learn's `GaussianMixture`."""

import warnings
from numbers import Integral
from typing import Any, ClassVar, Self

import jax
import numpy as np

try:
    from sklearn import mixture
except ImportError as error:
    raise ImportError(
        "blockem_jax.sklearn needs scikit-learn: pip install 'blockem_jax[sklearn]'"
    ) from error
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

import blockem_jax as bem
from blockem_jax.analysis.sweeps import without_padding
from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.fitting.starts import Starter
from blockem_jax.fitting.status import has_failed
from blockem_jax.solvers.base import Solver

_FAMILIES: dict[str, Any] = {
    "full": bem.Gaussian,
    "tied": bem.Gaussian,
    "diag": bem.DiagonalGaussian,
    "spherical": bem.SphericalGaussian,
}
_FLOATS = [np.float64, np.float32]
# Small inputs are padded to a few shapes, so that folds and grids do not each compile anew.
_PADDED_ROWS = 256, 2**14
_FEWEST_COMPONENTS = 4
# Fewer rows than this are scored by NumPy sooner than anything compiles.
_FEWEST_SCORED_ROWS = 2**13


class GaussianMixture(mixture.GaussianMixture):
    """`sklearn.mixture.GaussianMixture`, fitted by blockem_jax.

    It adds `sample_weight`, `partial_fit`, and two parameters:

    - `solver`: any blockem_jax solver. `EM()` runs scikit-learn's own iteration and stop rule. With
      the others, `tol` bounds the gain still to come.
    - `window`: how many of the latest batches a `partial_fit` rests on.
    """

    _parameter_constraints: ClassVar = mixture.GaussianMixture._parameter_constraints | {
        "solver": [Solver, None],
        "window": [Interval(Integral, 1, None, closed="left")],
    }

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float = 1e-6,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        solver: Solver | None = None,
        window: int = 20,
    ) -> None:
        super().__init__(
            n_components,
            covariance_type=covariance_type,
            tol=tol,
            reg_covar=reg_covar,
            max_iter=max_iter,
            n_init=n_init,
            init_params=init_params,
            weights_init=weights_init,
            means_init=means_init,
            precisions_init=precisions_init,
            random_state=random_state,
            warm_start=warm_start,
            verbose=verbose,
            verbose_interval=verbose_interval,
        )
        self.solver, self.window = solver, window

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = False
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        warm = self.warm_start and hasattr(self, "converged_")
        x, weights = self._checked(X, sample_weight, first=True)
        with jax.enable_x64(x.dtype == np.float64):
            result = self._fitted(*_padded(x, weights), warm)
            self._keep(result.model)
            history = jax.device_get(result.history)
        self._online: Any = None
        self.n_iter_ = len(history.objective)
        # scikit-learn records the objective before each M-step.
        self.lower_bounds_ = (history.objective - np.nan_to_num(history.gain)).tolist()
        self.lower_bound_ = self.lower_bounds_[-1] if self.n_iter_ else -np.inf
        gains = np.abs(history.gain[history.accepted])
        settled = not isinstance(self.solver, bem.EM) and bool(np.any(gains[-1:] < self.tol))
        self.converged_ = result.status == bem.Status.CONVERGED or settled
        if self.verbose:
            print(result)
        if not self.converged_ and self.max_iter > 0:
            warnings.warn(
                "Best performing initialization did not converge. Raise max_iter or tol, or check "
                "for degenerate data.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """One step of `OnlineEM`. The first batch also gives the start, unless there is a fit."""
        is_fitted = hasattr(self, "converged_")
        x, weights = self._checked(X, sample_weight, first=not is_fitted)
        online, state = bem.OnlineEM(self.window), getattr(self, "_online", None)
        x, weights = _padded(x.astype(self.means_.dtype) if is_fitted else x, weights)
        with jax.enable_x64(x.dtype == np.float64):
            if state is None:
                state = online.init(
                    self.model_ if is_fitted else self._fitted(x, weights, False).model, x
                )
                self.n_iter_, self.lower_bounds_ = 0, []
            self._online = state = jax.device_get(online.update(state, x, weights))
            self._keep(state.model)
        self.n_iter_, self.converged_, self.lower_bound_ = (
            self.n_iter_ + 1,
            False,
            float(state.objective),
        )
        self.lower_bounds_.append(self.lower_bound_)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        return self._scored(X, "log_prob", super().score_samples)

    def predict(self, X: Any) -> np.ndarray:
        return self._scored(X, "predict", super().predict)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._scored(X, "posterior", super().predict_proba)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        return float(np.average(self.score_samples(X).astype(float), weights=sample_weight))

    @property
    def model_(self) -> bem.Mixture:
        """The fit as a blockem_jax `Mixture`."""
        return self._mixture(self.weights_, self.means_, self.covariances_)

    def _checked(self, X: Any, sample_weight: Any, first: bool) -> tuple[np.ndarray, Any]:
        self._validate_params()
        x = validate_data(self, X, dtype=_FLOATS, ensure_min_samples=1 + first, reset=first)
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
    def _options(self) -> dict[str, Any]:
        return {"ridge": self.reg_covar or None, "tied": self.covariance_type == "tied"}

    def _mixture(self, weights: Any, means: Any, covariances: Any) -> bem.Mixture:
        return bem.Mixture(
            weights, _FAMILIES[self.covariance_type](means, covariances, **self._options)
        )

    @under_any_mesh
    def _fitted(self, x: np.ndarray, weights: Any, warm: bool) -> bem.Result:
        key = jax.random.key(check_random_state(self.random_state).randint(2**31))
        tol: Any = bem.Change(self.tol) if isinstance(self.solver, bem.EM) else self.tol or None
        options: dict[str, Any] = {
            "solver": self.solver,
            "max_rounds": self.max_iter,
            "tol": tol,
            "key": key,
        }
        if self.verbose > 1:
            options["callback"] = self._report
        given = [self.weights_init, self.means_init, self.precisions_init]
        if self.precisions_init is not None:
            given[2] = self._inverse(np.asarray(self.precisions_init, float))
        given = [self.weights_, self.means_, self.covariances_] if warm else given
        given = [None if part is None else np.asarray(part, x.dtype) for part in given]
        with warnings.catch_warnings(action="ignore", category=bem.ConvergenceWarning):
            if all(part is not None for part in given):
                result = bem.fit(self._mixture(*given), x, sample_weight=weights, **options)
            else:
                result = self._from_starts(x, weights, given, options)
        if result.status == bem.Status.INTERRUPTED:
            raise KeyboardInterrupt
        if has_failed(result.status):
            raise ValueError(f"Fitting the mixture model failed. {result.status.message}")
        return result

    def _from_starts(
        self, x: np.ndarray, weights: Any, given: list[Any], options: Any
    ) -> bem.Result:
        size = width = self.n_components
        is_free = all(part is None for part in given)
        if is_free and self.n_init == 1 and len(x) <= _PADDED_ROWS[1]:
            width = max(_FEWEST_COMPONENTS, 1 << (size - 1).bit_length())
        method = "random" if self.init_params.startswith("random") else "kmeans"
        family = _FAMILIES[self.covariance_type]
        starter = Starter.of(
            family, bem.Chunk(x, weights), width, method=method, **self._options
        ).with_live(size)

        def overridden(key: jax.Array) -> bem.Mixture:
            pairs = zip(given, _parts(starter.start(key)), strict=True)
            return self._mixture(*(found if own is None else own for own, found in pairs))

        starts = starter if is_free else overridden
        return without_padding(
            bem.fit_restarts(starts, starter.rows, n_restarts=self.n_init, **options), size
        )

    def _report(self, now: bem.Round) -> None:
        if now.number % self.verbose_interval == 0:
            print(f"  Iteration {now.number}\t{now.seconds:.3f}s\tobjective {now.objective:.5f}")

    def _inverse(self, spread: np.ndarray) -> np.ndarray:
        return np.linalg.inv(spread) if self.covariance_type in ("full", "tied") else 1 / spread

    def _keep(self, model: bem.Mixture) -> None:
        self.weights_, self.means_, spread = map(np.array, _parts(model))
        self.covariances_ = spread[0] if self.covariance_type == "tied" else spread
        wide = self.covariances_.astype(float)
        root = np.linalg.cholesky(wide).mT if _FAMILIES[self.covariance_type].is_full else wide**0.5
        self.precisions_ = self._inverse(wide).astype(spread.dtype)
        self.precisions_cholesky_ = self._inverse(root).astype(spread.dtype)

    def _scored(self, X: Any, method: str, by_numpy: Any) -> np.ndarray:
        check_is_fitted(self)
        shape = getattr(X, "shape", ())
        if (not shape or shape[0] < _FEWEST_SCORED_ROWS) and self.means_.dtype == np.float64:
            return by_numpy(X)
        x = validate_data(self, X, dtype=_FLOATS, reset=False)
        with jax.enable_x64(np.result_type(x, self.means_) == np.float64):
            scores = np.array(getattr(self.model_, method)(_padded(x, None)[0]))[: len(x)]
        return scores.astype(np.intp) if method == "predict" else scores


def _parts(model: bem.Mixture) -> tuple[Any, Any, Any]:
    family = model.components
    return model.weights, family.mean, getattr(family, family.spread_name)


def _padded(x: np.ndarray, weights: Any) -> tuple[np.ndarray, Any]:
    if len(x) > _PADDED_ROWS[1]:
        return x, weights
    spare = max(_PADDED_ROWS[0], 1 << (len(x) - 1).bit_length()) - len(x)
    weights = np.ones(len(x), x.dtype) if weights is None else weights
    return np.pad(x, ((0, spare), (0, 0)), "edge"), np.pad(weights, (0, spare))
