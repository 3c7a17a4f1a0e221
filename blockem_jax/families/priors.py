"""Conjugate priors. Each acts as a few more rows of evidence, so M-steps stay exact."""

import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from blockem_jax.data.arrays import as_parameter, broadcast_parameter, owned
from blockem_jax.data.registry import saveable
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import replace


class Prior(eqx.Module):
    """Every field is a number, or an array that broadcasts against what it concerns."""

    # Below these values the density has no maximum.
    least: ClassVar[dict[str, float]]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            setattr(self, field.name, jax.tree.map(owned, getattr(self, field.name)))

    def spread(self, dtype: DTypeLike, **shapes: tuple[int, ...]) -> Self:
        """The prior with each field in the given shape."""
        fields = {
            name: broadcast_parameter(
                getattr(self, name), f"{type(self).__name__}.{name}", shape, dtype
            )
            for name, shape in shapes.items()
        }
        return replace(self, **fields)

    def spread_evenly(self, dtype: DTypeLike, shape: tuple[int, ...]) -> Self:
        return self.spread(dtype, **{field.name: shape for field in dataclasses.fields(self)})

    def faults(self) -> dict[str, Bool[Array, "..."]]:
        return {
            f"The prior's {name} is under {least:g} for component {{index}}, where the posterior "
            f"has no maximum. Make it {least:g} or more.": getattr(self, name) < least
            for name, least in self.least.items()
        }


@saveable
class Dirichlet(Prior):
    """A prior for mixture weights, `Categorical` and `Multinomial`.

    It adds `concentration` - 1 to each count, so 1 is flat.
    """

    concentration: Any
    least: ClassVar = {"concentration": 1}


@saveable
class Beta(Prior):
    """A prior for `Bernoulli` and `Binomial`: `a` - 1 more successes, and `b` - 1 more failures."""

    a: Any
    b: Any
    least: ClassVar = {"a": 1, "b": 1}


@saveable
class GammaPrior(Prior):
    """A prior for the rates of `Poisson` and `Exponential`.

    It adds `shape` - 1 events, in an exposure of `rate`.
    """

    shape: Any
    rate: Any
    least: ClassVar = {"shape": 1, "rate": 0}


@saveable
class NormalInverseGamma(Prior):
    """A prior for `DiagonalGaussian`, `SphericalGaussian` and `LinearRegression`.

    A variance is InverseGamma(`shape`, `scale`). A mean or coefficient is normal about `mean`, with
    that variance over `strength`.
    """

    mean: Any
    strength: Any
    shape: Any
    scale: Any
    least: ClassVar = {"strength": 0, "shape": 0, "scale": 0}


@saveable
class NormalInverseWishart(Prior):
    """A prior for `Gaussian` and `StudentT`.

    A covariance is InverseWishart(`df`, `scale`), where `scale` is a matrix, its diagonal, or one
    number for all of that. A mean is normal about `mean`, with that covariance over `strength`.
    """

    mean: Any
    strength: Any
    df: Any
    scale: Any
    least: ClassVar = {"strength": 0, "df": 0}

    def spread(self, dtype: DTypeLike, **shapes: tuple[int, ...]) -> Self:
        scale = as_parameter(self.scale, "scale")
        if scale.ndim < 2:
            diagonal = broadcast_parameter(scale, "scale", shapes["scale"][-1:], dtype)
            scale = linalg.diagonal_matrix(diagonal)
        return Prior.spread(replace(self, scale=scale), dtype, **shapes)

    def faults(self) -> dict[str, Bool[Array, "..."]]:
        proper = linalg.is_positive_definite(self.scale) | jnp.all(self.scale == 0, axis=(-2, -1))
        return super().faults() | {
            "The prior's scale for component {index} must be positive definite, or 0.": ~proper
        }


def require_prior(prior: object, kind: type[Prior], owner: str) -> Any:
    if not isinstance(prior, kind):
        raise TypeError(f"The prior of {owner} must be a {kind.__name__}, not {prior!r}.")
    return prior
