"""The likeliest covariances of the form volume * orientation @ shape @ orientation.T.

Each of the three is the identity, equal for all components, or varying (Banfield and Raftery, 1993;
Celeux and Govaert, 1995). Which is a value here, so that all fourteen models are one program.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from blockem_jax.families.gaussian.terms import Matrices
from blockem_jax.families.kernel import PerComponent
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import choose, when
from blockem_jax.numerics.products import product

LETTERS = "IEV"
IDENTITY, EQUAL, VARYING = range(3)
# Where there is no closed form, volumes, shapes and axes are improved in turn.
_TURNS = 4


class Structure(NamedTuple):
    """Each is the place of a letter in `LETTERS`."""

    volume: Float[Array, ""]
    shape: Float[Array, ""]
    orientation: Float[Array, ""]

    @property
    def needs_axes(self) -> Bool[Array, ""]:
        """Whether only one of the shape and the orientation is shared, so that they must part."""
        return (self.orientation != IDENTITY) & (self.orientation != self.shape)

    def n_free(self, size: Array, dim: int) -> Array:
        """The free numbers in that many covariances."""
        pairs = zip(self, (1, dim - 1, dim * (dim - 1) // 2), strict=True)
        counts = [jnp.where(own == VARYING, size, own.astype(size.dtype)) * n for own, n in pairs]
        return jnp.sum(jnp.stack(counts), dtype=size.dtype)


def likeliest(
    structure: Structure, scatter: Matrices, shares: PerComponent, near: Matrices
) -> Matrices:
    """For components whose rows have these covariances as `scatter`, and these `shares` of all.

    It is no worse than `near`, if that has the structure.
    """
    dim, volumes = scatter.shape[-1], _volumes(linalg.factor(near)[0])
    identity = linalg.diagonal_matrix(jnp.ones_like(scatter[:, 0]))
    shares_axes = structure.needs_axes & (structure.orientation == EQUAL)

    def first_axes() -> Matrices:
        # Matrices that share their axes share them with any blend. An uneven one has no ties.
        blend = shares * (2 + jnp.cos(jnp.arange(len(near), dtype=near.dtype))) / volumes
        common = jnp.broadcast_to(product("k,kij->ij", blend, near), near.shape)
        return jnp.linalg.eigh(choose(shares_axes, common, scatter))[1]

    def improved(_: int, sofar: tuple[Matrices, PerComponent, Matrices]) -> tuple[Array, ...]:
        axes, volumes, shapes = sofar
        precisions = shares[:, None] / (volumes[:, None] * linalg.diagonal(shapes))
        axes = when(shares_axes, lambda: _turned(axes, scatter, precisions), axes)
        own = linalg.sandwich(axes.mT, scatter)
        is_aligned = structure.needs_axes | (structure.orientation == IDENTITY)
        own = choose(is_aligned, linalg.diagonal_matrix(linalg.diagonal(own)), own)
        relative = shares / volumes
        pooled = jnp.broadcast_to(
            product("k,kij->ij", relative / jnp.sum(relative), own), own.shape
        )
        shapes = jnp.select(
            [structure.shape == VARYING, structure.shape == EQUAL], [own, pooled], identity
        )
        root, whitener = linalg.factor(shapes)
        unit = _volumes(root)
        sizes = unit * jnp.sum(linalg.matmul(whitener, own) * whitener, axis=(1, 2)) / dim
        volumes = jnp.where(structure.volume == EQUAL, jnp.sum(shares * sizes), sizes)
        return axes, volumes, shapes / unit[:, None, None]

    axes = when(structure.needs_axes, first_axes, identity)
    first = axes, volumes, linalg.sandwich(axes.mT, near) / volumes[:, None, None]
    axes, volumes, shapes = jax.lax.fori_loop(0, _TURNS, improved, first)
    return volumes[:, None, None] * linalg.symmetrise(linalg.sandwich(axes, shapes))


def _volumes(root: Matrices) -> PerComponent:
    """The geometric mean of the eigenvalues, from a Cholesky factor."""
    logs = jnp.log(linalg.diagonal(root) / root[:, :1, 0])  # near 0, so that they keep their digits
    return root[:, 0, 0] ** 2 * jnp.exp(2 * jnp.mean(logs, axis=1))


def _turned(axes: Matrices, scatter: Matrices, precisions: Float[Array, "components dim"]) -> Array:
    """Shared `axes` after the best rotation of each pair of them, many disjoint pairs at a time."""
    places = jnp.arange(scatter.shape[-1], dtype=jnp.int32)

    def rotated(sofar: tuple[Array, Matrices], total: Array) -> tuple[tuple[Array, Matrices], None]:
        basis, own = sofar
        partners = (total - places) % len(places)
        pull, spread = precisions - precisions[:, partners], linalg.diagonal(own)
        along = jnp.sum(pull * (spread[:, partners] - spread), axis=0) / 2
        across = -jnp.sum(pull * (own[:, places, partners] + own[:, partners, places]), axis=0) / 2
        is_idle = (along == 0) & (across == 0)
        # Taken from the first of each pair, so that the two agree even at a right angle.
        angle = jnp.arctan2(across, jnp.where(is_idle, 1, along)) / 2
        angle = jnp.where(places <= partners, angle, -angle[partners])

        def columns(matrices: Array) -> Array:
            return (
                matrices * jnp.cos(angle)[None, None]
                + matrices[..., partners] * jnp.sin(angle)[None, None]
            )

        return (columns(basis), columns(columns(own).mT)), None

    (basis, _), _ = jax.lax.scan(rotated, (axes[:1], linalg.sandwich(axes.mT, scatter)), places)
    return jnp.broadcast_to(basis, axes.shape)
