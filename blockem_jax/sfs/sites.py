"""Sites in memory."""

from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from blockem_jax.numerics.control import take


class Sites(eqx.Module):
    """The sites that all populations share. `sites[index]` picks or reorders them."""

    # For each population, the likelihood of each count of derived alleles, over exp(offset).
    likelihoods: tuple[Float[np.ndarray, "sites bins"], ...]
    offset: Float[np.ndarray, " sites"]  # 0 in ANGSD's own files
    contig: Int[np.ndarray, " sites"]  # a place in `contigs`
    position: Int[np.ndarray, " sites"]  # from 0
    number: Int[np.ndarray, " sites"]  # among the shared sites, in the first file's order
    contigs: tuple[str, ...] = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the spectrum."""
        return tuple(table.shape[1] for table in self.likelihoods)

    def __len__(self) -> int:
        return len(self.offset)

    def __getitem__(self, index: Any) -> Self:
        return take(self, index)
