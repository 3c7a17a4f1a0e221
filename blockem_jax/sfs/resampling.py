"""The block bootstrap of a spectrum."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.options import as_count, as_key
from blockem_jax.data.preparation.schema import Schema
from blockem_jax.data.rows import Rows
from blockem_jax.fitting.fit import fit
from blockem_jax.fitting.result import Result
from blockem_jax.models.base import Engine, LatentModel, Scalar
from blockem_jax.numerics.control import choose, replace, take
from blockem_jax.sfs.reading import SiteStream
from blockem_jax.sfs.sites import Sites
from blockem_jax.sfs.spectrum import Spectrum, most_gain
from blockem_jax.solvers.base import Solver


class Replicates(LatentModel):
    """Spectra fitted side by side, each with its own weight for every block of sites.

    One pass over the sites serves them all, and no weight is stored for each site.
    """

    spectra: Spectrum
    draws: Any  # (replicates, blocks) integers: how often each block was drawn
    block_sites: int | None = eqx.field(static=True)

    @property
    def _one(self) -> Spectrum:
        return jax.eval_shape(lambda spectra: take(spectra, 0), self.spectra)

    def e_step(self, values: PyTree, weights: Float[Array, " tile"]) -> tuple[Array, Array]:
        sites, block = values
        draws = self.draws[:, block].astype(weights.dtype)
        counts, scores = jax.vmap(Spectrum.e_step, (0, None, 0))(
            self.spectra, sites, draws * weights[None]
        )
        return counts / len(draws), jnp.mean(draws * scores, axis=0)

    def m_step(self, statistics: Array, rows: Rows) -> Self:
        fitted = jax.vmap(Spectrum.m_step, (0, 0, None))(self.spectra, statistics, rows)
        seen = jnp.sum(statistics.reshape(len(statistics), -1), axis=1) > 0
        return replace(self, spectra=choose(seen, fitted, self.spectra))

    def q(self, candidate: Self, statistics: Array, rows: Rows) -> Scalar:
        return self.engine.q_gain(candidate, statistics, rows)[0]

    @property
    def extrapolates(self) -> bool:
        return True

    def whiten(self, change: Self, rows: Rows) -> Array:
        return self.spectra.whiten(change.spectra, rows) / len(self.draws) ** 0.5

    def moved(self, change: Self, rows: Rows) -> Self:
        return replace(
            self, spectra=jax.vmap(Spectrum.moved, (0, 0, None))(self.spectra, change.spectra, rows)
        )

    @property
    def tile_width(self) -> int:
        shape = self._one.shape
        return sum(shape) + len(self.draws) * (self._one.tile_width - sum(shape))

    @property
    def schema(self) -> Schema:
        return _Schema(self)

    @property
    def engine(self) -> Engine:
        return _Engine(self)


class _Engine(Engine[Replicates]):
    def q_gain(self, candidate: Replicates, statistics: Array, rows: Rows) -> tuple[Scalar, Scalar]:
        gain, size = jax.vmap(lambda old, new, own: old.engine.q_gain(new, own, rows))(
            self.model.spectra, candidate.spectra, statistics
        )
        return jnp.sum(gain), jnp.sum(size)

    def most_gain(self, statistics: Array) -> Scalar:
        return jnp.max(jax.vmap(most_gain)(self.model.spectra, statistics))

    def n_weights(self) -> int:
        return self.model._one.probabilities.size


class _Schema(Schema[Replicates]):
    def read(self, data: object, name: str) -> PyTree:
        assert isinstance(data, Sites)
        length = self.model.block_sites
        block = data.contig if length is None else data.number // length
        return (data.likelihoods, data.offset), block.astype(np.int32)

    def check_shapes(self, values: PyTree) -> None:
        self.model._one.schema.check_shapes(values and values[0])


@under_any_mesh
def bootstrap(
    start: Spectrum,
    sites: Sites | SiteStream,
    n_replicates: int,
    *,
    key: PRNGKeyArray | None = None,
    block_sites: int | None = None,
    solver: Solver | None = None,
    **fit_options: Any,
) -> Result:
    """Refit `start` on `n_replicates` resamples of the `sites`, and return one `Result`.

    Blocks are drawn with `key`: whole contigs, or runs of `block_sites` sites. `solver` and any
    `fit_options` go to `fit`.

    The result's model is a `Spectrum` with a leading axis of replicates, and its `details` are
    the number of sites in each. They are fitted together, and `tol` bounds the gain of each.
    """
    if not isinstance(sites, Sites | SiteStream):
        raise TypeError(f"sites must be what read_saf gives, not a {type(sites).__name__}.")
    n_replicates = as_count(n_replicates, "n_replicates")
    block_sites = None if block_sites is None else as_count(block_sites, "block_sites")
    sizes = _block_sizes(sites, block_sites)
    (present,) = np.nonzero(sizes)
    if len(present) < 2:
        unit = "contig" if block_sites is None else f"run of {block_sites:,} sites"
        raise ValueError(
            f"The {len(sites):,} sites make only one {unit}, so there is nothing to resample. Give "
            "a number of sites for each block, well beyond the reach of linkage."
        )
    draw_key, fit_key = jax.random.split(as_key(key))
    picks = jax.random.choice(draw_key, present, (n_replicates, len(present)))
    draws = jax.vmap(lambda own: jnp.bincount(own, length=len(sizes)))(picks).astype(jnp.int32)
    copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (n_replicates, *leaf.shape)), start)
    result = fit(Replicates(copies, draws, block_sites), sites, solver, key=fit_key, **fit_options)
    return replace(result, model=result.model.spectra, details=np.asarray(draws) @ sizes)


def _block_sizes(sites: Sites | SiteStream, block_sites: int | None) -> np.ndarray:
    if isinstance(sites, Sites):
        return np.bincount(sites.contig if block_sites is None else sites.number // block_sites)
    if block_sites is None:
        return sites.contig_sizes
    return np.diff(np.arange(0, len(sites), block_sites), append=len(sites))
