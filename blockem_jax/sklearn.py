"""Drop-ins for scikit-learn's `GaussianMixture` and `BayesianGaussianMixture`."""

import copy
import math
from collections.abc import Callable
from numbers import Integral
from typing import Any, ClassVar, Self

import jax
import numpy as np

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.streams import DataLike

try:
    from sklearn import mixture
except ImportError as error:
    raise ImportError(
        "blockem_jax.sklearn needs scikit-learn: pip install 'blockem_jax[sklearn]'"
    ) from error
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import check_is_fitted, validate_data

import blockem_jax as bem
from blockem_jax._sklearn_base import FAMILIES, FLOATS, DropIn, next_key
from blockem_jax._sklearn_bayes import BayesianGaussianMixture
from blockem_jax._sklearn_rounds import Pause, Start, digest
from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.fitting.rounds import Run
from blockem_jax.solvers.base import Solver

__all__ = ["BayesianGaussianMixture", "GaussianMixture"]

# Fewer rows than this are scored by NumPy sooner than anything compiles.
_FEWEST_SCORED_ROWS = 2**13


class GaussianMixture(DropIn, mixture.GaussianMixture):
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
        weights_init: Numbers | None = None,
        means_init: Numbers | None = None,
        precisions_init: Numbers | None = None,
        random_state: int | np.random.RandomState | None = None,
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

    def fit(self, X: DataLike, y: object = None, sample_weight: Numbers | None = None) -> Self:
        x, weights = self._checked(X, sample_weight, first=True)
        with jax.enable_x64(x.dtype == np.float64):
            fitted = (self._continued if self._is_warm else self._best_start)(x, weights)
        self.__dict__.update(vars(fitted))
        self._warn_unless_converged()
        return self

    def partial_fit(
        self, X: DataLike, y: object = None, sample_weight: Numbers | None = None
    ) -> Self:
        """One step of `OnlineEM`. The first batch also gives the start, unless there is a fit."""
        is_fitted = hasattr(self, "converged_")
        x, weights = self._checked(X, sample_weight, first=not is_fitted)
        x = x.astype(self._dtype) if is_fitted else x
        online = bem.OnlineEM(self.window)
        with jax.enable_x64(x.dtype == np.float64):
            state = self._carried_for(self.window)
            if state is None:
                start = self if is_fitted else self._best_start(x, weights)
                state = online.init(start.model_, x)
                self.n_iter_, self.lower_bounds_ = 0, []
            state = online.update(state, x, weights)
            self._keep(*_parts(state.model))
            self._carry(state, self.window)
            self.lower_bound_ = float(state.objective)
        self.n_iter_, self.converged_ = self.n_iter_ + 1, False
        self.lower_bounds_.append(self.lower_bound_)
        return self

    def score_samples(self, X: DataLike) -> np.ndarray:
        return self._log_prob(self._readable(X))

    def predict(self, X: DataLike) -> np.ndarray:
        x = self._readable(X)
        if self._suits_numpy(x):
            return self._estimate_weighted_log_prob(x).argmax(axis=1)
        return self._by_jax(x, bem.Mixture.predict).astype(np.intp)

    def predict_proba(self, X: DataLike) -> np.ndarray:
        x = self._readable(X)
        if self._suits_numpy(x):
            return np.exp(self._estimate_log_prob_resp(x)[1])
        return self._by_jax(x, bem.Mixture.posterior)

    def score(self, X: DataLike, y: object = None, sample_weight: Numbers | None = None) -> float:
        return self._score(self._readable(X), sample_weight)

    @property
    def model_(self) -> bem.Mixture:
        """The fit as a blockem_jax `Mixture`."""
        return self._mixture(bem.Mixture, self._parameters(), self._dtype)

    # Fitting

    @under_any_mesh
    def _best_start(self, x: np.ndarray, weights: np.ndarray | None) -> Self:
        """A fitted copy. Starts run one by one, so that none depends on how many there are."""
        given = [self.weights_init, self.means_init, self.precisions_init]
        if self.precisions_init is not None:
            given[2] = self._inverse(np.asarray(self.precisions_init, float))
        random_state = check_random_state(self.random_state)
        if all(part is not None for part in given):
            return self._fitted(given, x, weights, next_key(random_state), self.max_iter)
        starter = self._starter(x, weights)
        best, best_marks = None, np.full(2, -np.inf)
        for _ in range(self.n_init):
            key = next_key(random_state)
            found = _parts(starter.form.restored(starter.start(key)))
            if starter.method == "random":  # the other starts have it from their M-step
                found[2] += self.reg_covar * (np.eye(x.shape[1]) if self._is_full else 1)
            start = [a if own is None else own for own, a in zip(given, found, strict=True)]
            try:
                fitted = self._fitted(start, x, weights, key, self.max_iter)
            except ValueError as error:
                failure = error
                continue
            if self.n_init == 1:
                return fitted
            # The bound lags the score by a round. More starts must lower neither.
            marks = np.array([fitted._score(x, weights), fitted.lower_bound_])
            if best is None or np.all(marks >= best_marks):
                best, best_marks = fitted, marks
        if best is None:
            raise failure
        return best

    @under_any_mesh
    def _continued(self, x: np.ndarray, weights: np.ndarray | None) -> Self:
        """A copy after a warm start."""
        key = next_key(check_random_state(self.random_state))
        if (run := self._carried_for(x, weights, self.solver)) is not None:
            start = [part[: len(self.means_)] for part in _parts(run.state.model)]
            return self._fitted(start, x, weights, key, self.max_iter, run=run)
        # A solver that starts afresh has no past to stop by, so scikit-learn's rule judges round 1.
        change = self._score(x, weights) - getattr(self, "lower_bound_", -np.inf)
        settled = self.max_iter > 0 and abs(change) < self.tol
        fitted = self._fitted(self._parameters(), x, weights, key, 1 if settled else self.max_iter)
        if settled:
            fitted.converged_, fitted._carried = True, None
        return fitted

    def _fitted(
        self,
        start: list[Any],
        x: np.ndarray,
        weights: np.ndarray | None,
        key: jax.Array,
        n_rounds: int,
        run: Run | None = None,
    ) -> Self:
        """A copy, fitted from `start` or on from `run`."""
        pause = Pause(run)
        tol = bem.Change(self.tol) if isinstance(self.solver, bem.EM) else self.tol or None
        options = {"max_rounds": pause.rounds + n_rounds, "tol": tol, "checkpoint": pause}
        result = self._run(self._mixture(Start, start, x.dtype), x, weights, key, **options)
        fitted, history = copy.copy(self), jax.device_get(result.history)
        fitted._keep(*_parts(result.model))
        if not self.reg_covar and n_rounds and np.any(result.collapsed):
            fitted._refuse_collapse(x if weights is None else x[weights > 0])
        fitted.n_iter_ = len(history.objective)
        # scikit-learn records the objective before each M-step.
        fitted.lower_bounds_ = (history.objective - np.nan_to_num(history.gain)).tolist()
        fitted.lower_bound_ = fitted.lower_bounds_[-1] if fitted.n_iter_ else -np.inf
        fitted.converged_ = self._has_converged(result)
        if result.status == bem.Status.MAX_ROUNDS and self.warm_start:
            fitted._carry(pause.run, x, weights, self.solver)
        return fitted

    def _refuse_collapse(self, x: np.ndarray) -> None:
        """scikit-learn has no floors, so its own round raises if it could not go on from here."""
        with np.errstate(all="ignore"):
            copy.copy(self)._m_step(x, self._e_step(x)[1])

    # A solver's state holds from call to call, until its context or the attributes change.

    def _carry(self, state: Any, *context: object) -> None:
        self._carried: Any = self._identity(context), jax.device_get(state)

    def _carried_for(self, *context: object) -> Any:
        carried = getattr(self, "_carried", None)
        return carried[1] if carried and carried[0] == self._identity(context) else None

    def _identity(self, context: tuple[Any, ...]) -> bytes:
        return digest(*context, *self._attributes(), self.covariance_type, self.reg_covar)

    # Attributes and models

    @property
    def _dtype(self) -> np.dtype:
        return np.result_type(np.float32, *self._attributes())

    def _attributes(self) -> list[np.ndarray]:
        """Those that scikit-learn computes with. Users may set these, and no others."""
        return [np.asarray(a) for a in (self.weights_, self.means_, self.precisions_cholesky_)]

    def _parameters(self) -> list[np.ndarray]:
        weights, means, root = (part.astype(float) for part in self._attributes())
        root = self._inverse(root)
        return [weights / weights.sum(), means, root.mT @ root if self._is_full else root**2]

    def _mixture(self, kind: type[bem.Mixture], parts: list[Any], dtype: np.dtype) -> bem.Mixture:
        weights, means, spread = (np.asarray(part, dtype) for part in parts)
        return kind(weights, FAMILIES[self.covariance_type](means, spread, **self._options))

    def _keep(self, weights: np.ndarray, means: np.ndarray, spread: np.ndarray) -> None:
        self.weights_, self.means_, self._carried = weights, means, None
        self.covariances_ = spread[0] if self.covariance_type == "tied" else spread
        self.precisions_ = self._inverse(self.covariances_.astype(float)).astype(spread.dtype)
        self.precisions_cholesky_ = self._precision_root(self.covariances_)

    # Scoring

    def _readable(self, X: DataLike) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, dtype=FLOATS, reset=False)

    def _suits_numpy(self, x: np.ndarray) -> bool:
        return len(x) < _FEWEST_SCORED_ROWS and self._dtype == np.float64

    def _by_jax(self, x: np.ndarray, method: Callable[..., jax.Array]) -> np.ndarray:
        with jax.enable_x64(np.result_type(x, self._dtype) == np.float64):
            return np.array(method(self.model_, x))

    def _log_prob(self, x: np.ndarray) -> np.ndarray:
        if self._suits_numpy(x):
            return self._estimate_log_prob_resp(x)[0]
        # Weights that were set by hand need not add up to 1.
        return self._by_jax(x, bem.Mixture.log_prob) + math.log(math.fsum(self.weights_))

    def _score(self, x: np.ndarray, weights: Any) -> float:
        return float(np.average(self._log_prob(x).astype(float), weights=weights))


def _parts(model: bem.Mixture) -> list[np.ndarray]:
    family = model.components
    return [np.array(a) for a in (model.weights, family.mean, getattr(family, family.spread_name))]
