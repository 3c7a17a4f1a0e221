"""Sites in memory."""

from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from blockem_jax.numerics.control import take


class Sites(eqx.Module):
    """The sites that all populations share. `sites[index]` picks or reorders them.

    - `likelihoods`: for each population, that of each count of derived alleles, over exp(`offset`).
      The offset is 0 in ANGSD's own files.
    - `contig`: each site's place in the names `contigs`.
    - `position`: on that contig, from 0.
    - `number`: among the shared sites, in the first file's order.
    """

    likelihoods: tuple[Float[np.ndarray, "sites bins"], ...]
    offset: Float[np.ndarray, " sites"]
    contig: Int[np.ndarray, " sites"]
    position: Int[np.ndarray, " sites"]
    number: Int[np.ndarray, " sites"]
    contigs: tuple[str, ...] = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the spectrum."""
        return tuple(table.shape[1] for table in self.likelihoods)

    def __len__(self) -> int:
        return len(self.offset)

    def __getitem__(self, index: Any) -> Self:
        return take(self, index)
