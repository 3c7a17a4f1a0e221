"""The likeliest covariances of the form volume * orientation @ shape @ orientation.T.

Each of the three is the identity, equal for all components, or varying (Banfield and Raftery, 1993;
Celeux and Govaert, 1995). Which is a value here, so that all fourteen models are one program.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from blockem_jax.families.gaussian.terms import Matrices
from blockem_jax.families.kernel import ByColumn, PerComponent
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import choose, when
from blockem_jax.numerics.products import product

Columns = Bool[Array, " dim"]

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
        numbers = [jnp.where(own == VARYING, size, own.astype(size.dtype)) * n for own, n in pairs]
        return jnp.sum(jnp.stack(numbers), dtype=size.dtype)


def likeliest(
    structure: Structure, scatter: Matrices, shares: PerComponent, near: Matrices, constant: Columns
) -> Matrices:
    """For components whose rows have these covariances as `scatter`, and these `shares` of all.

    It is no worse than `near`, if that has the structure. Columns that are `constant` take no part,
    and get a variance of 0.
    """
    varies = ~constant | jnp.all(constant)
    dim, volumes = jnp.sum(varies, dtype=near.dtype), _factored(near, varies)[1]
    identity = linalg.diagonal_matrix(jnp.ones_like(scatter[:, 0]))
    shares_axes = structure.needs_axes & (structure.orientation == EQUAL)
    is_aligned = structure.needs_axes | (structure.orientation == IDENTITY)

    def first_axes() -> tuple[Matrices, Columns]:
        # Matrices that share their axes share them with any blend. An uneven one has no ties.
        blend = shares * (2 + jnp.cos(jnp.arange(len(near), dtype=near.dtype))) / volumes
        common = jnp.broadcast_to(product("k,kij->ij", blend, near), near.shape)
        own = choose(shares_axes, common, scatter)
        below_all = -jnp.max(own, axis=(1, 2), keepdims=True) * identity
        return jnp.linalg.eigh(_masked(own, varies, below_all))[1], jnp.sort(varies)

    axes, counts = when(structure.needs_axes, first_axes, (identity, varies))

    def improved(_: int, sofar: tuple[Matrices, PerComponent, Matrices]) -> tuple[Array, ...]:
        axes, volumes, shapes = sofar
        precisions = shares[:, None] / (volumes[:, None] * linalg.diagonal(shapes))
        axes = when(shares_axes, lambda: _turned(axes, scatter, precisions, counts), axes)
        own = _masked(linalg.sandwich(axes.mT, scatter), counts, 0 * identity)
        own = choose(is_aligned, aligned(own), own)
        relative = shares / volumes
        pooled = product("k,kij->ij", relative / jnp.sum(relative), own)[None]
        kinds = [structure.shape == VARYING, structure.shape == EQUAL]
        shapes = jnp.select(kinds, [own, jnp.broadcast_to(pooled, own.shape)], identity)
        whitener, unit = _factored(shapes, counts)
        sizes = unit * jnp.sum(linalg.matmul(whitener, own) * whitener, axis=(1, 2)) / dim
        volumes = jnp.where(structure.volume == EQUAL, jnp.sum(shares * sizes), sizes)
        return axes, volumes, _masked(shapes / unit[:, None, None], counts, identity)

    shapes = _masked(linalg.sandwich(axes.mT, near) / volumes[:, None, None], counts, identity)
    axes, volumes, shapes = jax.lax.fori_loop(0, _TURNS, improved, (axes, volumes, shapes))
    whole = volumes[:, None, None] * linalg.symmetrise(linalg.sandwich(axes, shapes))
    return _masked(whole, varies, 0 * identity)


def aligned(matrices: Matrices) -> Matrices:
    return linalg.diagonal_matrix(linalg.diagonal(matrices))


def _masked(matrices: Matrices, kept: Columns, otherwise: Matrices) -> Matrices:
    return jnp.where(linalg.outer(kept)[None], matrices, otherwise)


def _factored(matrices: Matrices, counts: Columns) -> tuple[Matrices, PerComponent]:
    """The whitener and the geometric mean of the eigenvalues, over the columns that count."""
    # Logarithms near 0 keep their digits.
    unit = jnp.max(jnp.where(counts[None], linalg.diagonal(matrices), 0), axis=1)
    filling = linalg.diagonal_matrix(unit[:, None] * jnp.ones_like(matrices[:, 0]))
    root, whitener = linalg.factor(_masked(matrices, counts, filling))
    logs = jnp.sum(jnp.log(linalg.diagonal(root) ** 2 / unit[:, None]), axis=1)
    return whitener, unit * jnp.exp(logs / jnp.sum(counts, dtype=unit.dtype))


def _turned(axes: Matrices, scatter: Matrices, precisions: ByColumn, counts: Columns) -> Matrices:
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
        angle = jnp.where(counts & counts[partners], angle, 0)

        def columns(matrices: Array) -> Array:
            return (
                matrices * jnp.cos(angle)[None, None]
                + matrices[..., partners] * jnp.sin(angle)[None, None]
            )

        return (columns(basis), columns(columns(own).mT)), None

    (basis, _), _ = jax.lax.scan(rotated, (axes[:1], linalg.sandwich(axes.mT, scatter)), places)
    return jnp.broadcast_to(basis, axes.shape)
