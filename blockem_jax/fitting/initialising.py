"""`init`."""

from collections.abc import Sequence
from typing import Any, Literal

from jaxtyping import PRNGKeyArray

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.covariates import joined
from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.options import as_key
from blockem_jax.data.streams import Chunk, DataLike
from blockem_jax.families.base import FamilyLike
from blockem_jax.families.priors import Dirichlet
from blockem_jax.fitting.chain_starts import starter_for
from blockem_jax.fitting.task import leeway_for
from blockem_jax.models.markov.model import Chain
from blockem_jax.numerics.control import is_traced


@under_any_mesh
def init(
    family: FamilyLike | Chain,
    x: DataLike,
    n_components: int | Sequence[int],
    *,
    key: PRNGKeyArray | None = None,
    sample_weight: Numbers | None = None,
    method: Literal["kmeans", "random"] = "kmeans",
    labels: Numbers | None = None,
    responsibilities: Numbers | None = None,
    covariates: Any = None,
    weight_prior: Dirichlet | None = None,
    **options: Any,
) -> Any:
    """A starting mixture of `n_components` from `family`, for `x`. Works under `jit` and `vmap`.

        start = bem.init(bem.Gaussian, x, 8, key=jax.random.key(0))

    `family` is a class, `Family.using(...)`, an instance to refine, or a dictionary of those for a
    `Product`. A list of families goes with a list of how many components each gets. With
    `HiddenMarkov.of(family)` the start is a hidden Markov model, and `x` holds sequences.

    - `method="kmeans"`: greedy k-means++ and a few Lloyd steps on a bounded sample, with the
      columns as they are and in two scalings. The likeliest result is kept.
    - `method="random"`: broad components at rows drawn at random.
    - `labels` (one integer a row, or -1) or `responsibilities` (rows by components): the M-step on
      those.

    `key` seeds the search, and without one the start is always the same. `sample_weight` and
    `covariates` are as in `fit`, and `weight_prior` is a `Dirichlet` on the mixing weights. Other
    `options` go to the family, such as `missing`, `prior`, `tied` and `min_variance`.
    """
    options |= {
        "method": method,
        "responsibilities": responsibilities,
        "weight_prior": weight_prior,
    }
    chunk, keep = (
        Chunk(joined(x, covariates), sample_weight, labels),
        is_traced((key, responsibilities)),
    )
    leeway = leeway_for(None, None, key)
    starter = starter_for(family, chunk, n_components, keep, leeway, **options)
    return starter.form.restored(starter.start(as_key(key)))
