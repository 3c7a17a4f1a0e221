"""Batched operations on small symmetric matrices."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from blockem_jax.numerics import hardware
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.products import product

Matrix = Float[Array, "*batch dim dim"]
Vector = Float[Array, "*batch dim"]
# For each eigenvalue, the slope and the intercept of the straight piece on which it lies.
Pieces = Callable[[Vector], tuple[Array, Array]]

# Up to this size, a library call for each matrix costs more than its arithmetic.
SMALL = 6


def matmul(a: Float[Array, "*batch i j"], b: Float[Array, "*batch j k"]) -> Array:
    if a.shape[-1] > SMALL:
        return product("...ij,...jk->...ik", a, b)
    if b.shape[-1] <= SMALL:
        return jnp.sum(a[..., :, :, None] * b[..., None, :, :], axis=-2)
    # Over a tile, that reduction would be ten times slower than its terms written out.
    a, b = jax.lax.optimization_barrier((a, b))
    terms = [a[..., :, j, None] * b[..., None, j, :] for j in range(a.shape[-1])]
    return jax.lax.optimization_barrier(sum(terms[1:], terms[0]))


def matvec(matrix: Matrix, vector: Vector) -> Vector:
    return jnp.sum(matrix * vector[..., None, :], axis=-1)


def sandwich(outside: Matrix, inside: Matrix) -> Matrix:
    """outside @ inside @ outside.T"""
    return matmul(matmul(outside, inside), outside.mT)


def outer(vector: Vector) -> Matrix:
    return vector[..., :, None] * vector[..., None, :]


def diagonal(matrix: Matrix) -> Vector:
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def diagonal_matrix(vector: Vector) -> Matrix:
    size = vector.shape[-1]
    on_diagonal = jnp.broadcast_to(jnp.eye(size, dtype=bool), (*vector.shape, size))
    return jnp.where(on_diagonal, vector[..., None], 0)


def symmetrise(matrix: Matrix) -> Matrix:
    return (matrix + matrix.mT) / 2


def from_spectrum(values: Vector, vectors: Matrix) -> Matrix:
    return matmul(vectors * values[..., None, :], vectors.mT)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def map_spectrum(pieces: Pieces, matrix: Matrix) -> Array:
    """`matrix` with a piecewise linear function applied to its eigenvalues.

    Leading axes that `pieces` adds give several functions for one decomposition.
    """
    values, vectors = jnp.linalg.eigh(matrix)
    slope, intercept = pieces(values)
    vectors = jnp.broadcast_to(vectors, (*slope.shape, slope.shape[-1]))
    return from_spectrum(slope * jnp.broadcast_to(values, slope.shape) + intercept, vectors)


@map_spectrum.defjvp
def _map_spectrum_change(pieces: Pieces, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    """By divided differences. The derivative of `eigh` is NaN where eigenvalues repeat."""
    values, vectors = jnp.linalg.eigh(*primals)
    slope, intercept = pieces(values)
    shape = (*slope.shape, slope.shape[-1])
    turned = jnp.broadcast_to(sandwich(vectors.mT, symmetrise(*tangents)), shape)
    values, vectors = jnp.broadcast_to(values, slope.shape), jnp.broadcast_to(vectors, shape)

    def gaps(vector: Vector) -> Matrix:
        return vector[..., :, None] - vector[..., None, :]

    # Exactly 0 for a pair on one piece, however close together.
    bend = gaps(slope) * values[..., None, :] + gaps(intercept)
    rates = slope[..., :, None] + safe_divide(bend, gaps(values))
    return map_spectrum(pieces, *primals), sandwich(vectors, symmetrise(rates) * turned)


def factor(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """The lower Cholesky factor and its inverse; not finite unless positive definite."""
    identity = diagonal_matrix(jnp.ones_like(matrix[..., 0]))
    if matrix.shape[-1] > SMALL:
        root = jnp.linalg.cholesky(matrix)
        return root, jax.lax.linalg.triangular_solve(root, identity, left_side=True, lower=True)
    size = matrix.shape[-1]

    def eliminate(pivot: Array, both: Array) -> Array:
        place = jax.lax.broadcasted_iota(pivot.dtype, both.shape, both.ndim - 2)
        row = jax.lax.dynamic_index_in_dim(both, pivot, -2)
        row /= jnp.sqrt(jax.lax.dynamic_index_in_dim(row, pivot, -1))
        below = both - row[..., :size].mT * row
        return jnp.where(place == pivot, row, jnp.where(place > pivot, below, both))

    # One array for both factors, since each array that a loop updates is a kernel to compile.
    # On an accelerator each turn of a loop is a launch, so there it is written out.
    both = jnp.concatenate([symmetrise(matrix), identity], -1)
    both = jax.lax.fori_loop(0, size, eliminate, both, unroll=not hardware.on_cpu())
    return jnp.tril(both[..., :size].mT), both[..., size:]


def is_positive_definite(matrix: Matrix) -> Array:
    root, _ = factor(jax.lax.stop_gradient(matrix))
    return jnp.all(diagonal(root) > 0, axis=-1)
