"""Drawing rows from a mixture."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from blockem_jax.families import stacks
from blockem_jax.families.kernel import Scores
from blockem_jax.models.mixture.parameters import MixtureParameters, without_membership
from blockem_jax.numerics import hardware
from blockem_jax.numerics.elementary import safe_log
from blockem_jax.programs.calls import program, program_with_static

# The same on every platform, so that a key gives the same rows on all.
_DRAWS_AT_ONCE = 2**16


def _membership_scores(model: Any, covariates: Float[Array, "rows terms"]) -> Scores:
    kernel = model.membership.kernel(safe_log(model.weights))
    return kernel.scores(kernel.features(covariates))


@program
def membership_weights(
    model: MixtureParameters, covariates: Array
) -> Float[Array, "rows components"]:
    return jnp.exp(_membership_scores(model, covariates)).T


@program_with_static("n", repeats="n")
def draw(model: MixtureParameters, key: PRNGKeyArray, n: int, covariates: Array | None) -> PyTree:
    n_batches = max(1, -(-n // _DRAWS_AT_ONCE))
    size = -(-n // n_batches)

    def batch(key: PRNGKeyArray, covariates: Array | None) -> PyTree:
        label_key, key = jax.random.split(key)
        if covariates is None:
            labels = jax.random.choice(label_key, model.n_components, (size,), p=model.weights)
        else:
            labels = jax.random.categorical(
                label_key, _membership_scores(model, covariates), axis=0
            )
        return stacks.sample(without_membership(model).groups, key, labels.astype(jnp.int32))

    if n_batches == 1:
        return batch(key, covariates)
    if covariates is not None:
        covariates = jnp.resize(covariates, (n_batches, size, covariates.shape[1]))
    drawn = jax.lax.map(
        lambda own: batch(*own),
        (jax.random.split(key, n_batches), covariates),
        batch_size=hardware.tiles_at_once(_DRAWS_AT_ONCE),
    )
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n], drawn)
