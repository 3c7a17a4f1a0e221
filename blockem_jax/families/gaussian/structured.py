"""Gaussians with any of mclust's fourteen covariance structures."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from blockem_jax.data.arrays import Numbers, broadcast_parameter
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.families import constraints
from blockem_jax.families.base import Columns, Evidence, Traits
from blockem_jax.families.gaussian import structures
from blockem_jax.families.gaussian.base import Target
from blockem_jax.families.gaussian.full import Gaussian
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.structures import IDENTITY, LETTERS, VARYING, Structure
from blockem_jax.families.gaussian.terms import Matrices
from blockem_jax.families.kernel import ByColumn, PerComponent
from blockem_jax.families.protocols import Counted
from blockem_jax.families.survey import Survey
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import choose, replace
from blockem_jax.numerics.elementary import epsilon

# Of what the floors would add to a scatter that is to be pooled. It keeps that factorable.
_SHARE_OF_FLOORS = 0.1


@saveable
class StructuredGaussian(Gaussian, Counted):
    """Gaussians whose covariances may share their volume, their shape or their orientation.

        bem.init(bem.StructuredGaussian.using(structure="VEV"), x, 3)

    `structure` has a letter for each of those three: E for equal, V for varying, or I for round or
    along the columns. `STRUCTURES` lists all fourteen. A fit first gives the `covariance` that
    structure. `mean`, `min_variance`, `ridge`, `missing` and `columns` are as in `Gaussian`.
    """

    letters: Float[Array, "components 3"]  # as numbers, so that all structures share a program
    shares: PerComponent  # of the rows, at the last M-step
    STRUCTURES: ClassVar[tuple[str, ...]] = (
        *("EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE"),
        *("VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV"),
    )

    def __init__(
        self,
        mean: Numbers,
        covariance: Numbers,
        structure: str,
        min_variance: Numbers | None = None,
        *,
        ridge: Numbers | None = None,
        missing: bool = False,
        columns: Columns = None,
    ) -> None:
        if not isinstance(structure, str) or structure.upper() not in self.STRUCTURES:
            raise ValueError(
                f"structure must be one of {', '.join(self.STRUCTURES)}, not {structure!r}."
            )
        options: dict[str, Any] = {"ridge": ridge, "missing": missing, "columns": columns}
        super().__init__(mean, covariance, min_variance, **options)
        stack, dtype = self.mean.shape[:-1], self.mean.dtype
        places = list(map(LETTERS.index, structure.upper()))
        self.letters = broadcast_parameter(places, "structure", (*stack, 3), dtype)
        self.shares = broadcast_parameter(1.0, "shares", stack, dtype)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        if "structure" not in options:
            raise TypeError('Name a structure, as in StructuredGaussian.using(structure="VEV").')
        if refused := sorted({"prior", "tied"} & set(options)):
            raise TypeError(f"StructuredGaussian takes no {refused[0]}=. Use Gaussian.")
        return super().template(data, size, **options)

    @property
    def structure(self) -> str:
        """Its three letters."""
        return "".join(LETTERS[int(place)] for place in np.ravel(np.asarray(self.letters))[:3])

    @property
    def traits(self) -> Traits:
        own = super().traits
        return own._replace(options=(*own.options, "letters"), is_coupled=True)

    @property
    def _structure(self) -> Structure:
        return Structure(*self.letters[0])

    def count_free(self, name: str, copies: Int[Array, ""]) -> Int[Array, ""]:
        if name == "mean":
            return copies * self.dim
        return jnp.where(copies > 0, self._structure.n_free(copies, self.dim), 0)

    def _floored(self, target: Target, covariance: Matrices, evidence: Evidence) -> Matrices:
        count = target.moments.count
        moments = replace(target.moments, count=0 * count + 1, scatter=covariance)
        return super()._maximise(target._replace(moments=moments), evidence).covariance

    def _unfloored(self, target: Target, evidence: Evidence) -> tuple[Matrices, PerComponent]:
        """The likeliest covariances that have the structure, and the shares of the rows."""
        counts, own = jnp.where(evidence.suffices, evidence.counts, 0), target.moments.covariance
        own = choose(evidence.suffices, own, self.covariance)
        # A shape of its own needs all of its floors, or it would thin without end.
        share = jnp.where(self._structure.shape == VARYING, 1, _SHARE_OF_FLOORS).astype(own.dtype)
        own = choose(self._structure.orientation == IDENTITY, structures.aligned(own), own)
        own += share * (self._floored(target, own, evidence) - own)
        shares = counts / jnp.sum(counts)
        constant = evidence.survey.constant
        return structures.likeliest(self._structure, own, shares, self.covariance, constant), shares

    def _maximise(self, target: Target, evidence: Evidence) -> Self:
        covariance, shares = self._unfloored(target, evidence)
        covariance = self._floored(target, covariance, evidence)
        covariance = constraints.unless_frozen(self, "covariance", covariance)
        mean = choose(evidence.suffices, target.moments.mean, self.mean)
        moved = replace(self, mean=mean, shares=shares)
        new = replace(moved, covariance=covariance)
        if evidence.smooth:
            return new
        # Floors and frozen components can spoil the step, and the old covariances then stay.
        gain, size = (jnp.sum(own) for own in moved._q_gain(new, target))
        noise = epsilon(gain) * (size + self.dim * jnp.sum(evidence.counts))
        return choose(gain >= -noise, new, moved)

    def floored_directions(self, evidence: Evidence) -> tuple[Int[Array, " components"], Array]:
        seen: Moments = evidence.statistics
        evidence = evidence._replace(smooth=False)
        own = choose(
            self._structure.orientation == IDENTITY, structures.aligned(seen.scatter), seen.scatter
        )
        shared = seen.count[:, None, None] * self._unfloored(self._target(evidence), evidence)[0]
        seen = replace(seen, scatter=choose(self._structure.shape == VARYING, own, shared))
        return super().floored_directions(evidence._replace(statistics=seen))

    def _structured(self, survey: Survey) -> Self:
        """The nearest components that have the structure, before any floors."""
        shares, own = self.shares / jnp.sum(self.shares), self.covariance
        covariance = structures.likeliest(self._structure, own, shares, own, survey.constant)
        least = jnp.where(survey.constant[None], self._resolution(self.mean, survey), 0)
        return replace(self, covariance=covariance + linalg.diagonal_matrix(least))

    def project(self, survey: Survey) -> Self:
        return Gaussian.project(super().project(survey)._structured(survey), survey)

    def moved(self, change: Self, survey: Survey) -> Self:
        """A floor would undo the structure, so a fit that rests on one takes no leap in it."""
        new = super().moved(change, survey)._structured(survey)
        floored = Gaussian.project(new, survey).covariance
        is_free = jnp.all((floored == new.covariance) | (self.shares == 0)[:, None, None])
        return replace(new, covariance=choose(is_free, floored, self.covariance))

    def around(self, centres: ByColumn, rows: Rows) -> Self:
        return super().around(centres, rows)._structured(Survey.of_rows(rows, False))
