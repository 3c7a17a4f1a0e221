"""`fit_restarts`."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.streams import DataLike
from blockem_jax.fitting.contest import Contest
from blockem_jax.fitting.host import Callback
from blockem_jax.fitting.result import Result
from blockem_jax.fitting.stopping import Change
from blockem_jax.fitting.task import MAX_ROUNDS, PATIENCE, TOL
from blockem_jax.solvers.base import Solver

N_RESTARTS = 8


@under_any_mesh
def fit_restarts(
    family: Any,
    x: DataLike,
    n_components: int | Sequence[int] | None = None,
    *,
    n_restarts: int = N_RESTARTS,
    key: PRNGKeyArray | None = None,
    moves: int | None = None,
    solver: Solver | None = None,
    sample_weight: Numbers | None = None,
    labels: Numbers | None = None,
    covariates: Any = None,
    max_rounds: int = MAX_ROUNDS,
    tol: float | Change | None = TOL,
    validation: DataLike | None = None,
    patience: int | None = PATIENCE,
    screen_rounds: int | None = None,
    keep_fraction: float = 0.25,
    callback: Callback | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
    **init_options: Any,
) -> Result:
    """The `best` of `n_restarts` fits to `x` from unlike starts, improved by moves.

        result = bem.fit_restarts(bem.Gaussian, x, 8)

    - `family`, `n_components` and any `init_options` go to `init`. In place of a family, give any
      traceable function from a key to a start.
    - `key`: restart i uses key i of `jax.random.split(key, n_restarts)`. Without one, the result is
      always the same.
    - `moves`: a move splits a few components and drops as many, and is kept if the fit gains. The
      search ends once this many fail in a row. By default that is 16, or 0 if the restarts agree.
    - `screen_rounds`: every restart gets that many rounds, and only the best `keep_fraction` of
      them are fitted in full.
    - `mesh` spreads the restarts over its devices.
    - `solver`, `sample_weight`, `labels`, `covariates`, `max_rounds`, `tol`, `validation`,
      `patience`, `callback` and `progress` are as in `fit`.
    """
    contest = Contest(**locals())
    return contest.finished(contest.winner())
