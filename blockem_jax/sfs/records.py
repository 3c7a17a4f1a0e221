"""Consecutive sites as a SAF file stores them, and their likelihoods."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

# Beyond this range, a product of several populations' likelihoods could leave float32.
_SAFE_SUM = 1e-3, 1e6


class Records(NamedTuple):
    words: Int[np.ndarray, " words"]
    n_bins: int
    starts: Int[np.ndarray, " sites"] | None  # of each site's band; None if all bins are stored

    def likelihoods(self) -> tuple[Float[np.ndarray, "sites bins"], Float[np.ndarray, " sites"]]:
        """With their log offsets, which are NaN for a site with no finite likelihood."""
        logs, band = (self.words.view("<f4"), None) if self.starts is None else self._banded()

        def spread(values: np.ndarray, elsewhere: float) -> np.ndarray:
            if band is None:
                return values.reshape(-1, self.n_bins)
            table = np.full(band.shape, elsewhere, np.float32)
            table[band] = values
            return table

        with np.errstate(all="ignore"):
            table = spread(np.exp(logs), 0)
            sums, offset = np.einsum("sb->s", table), np.zeros(len(table), np.float32)
            if (odd := ~((sums > _SAFE_SUM[0]) & (sums < _SAFE_SUM[1]))).any():
                own = spread(logs, -np.inf)[odd]
                peak = own.max(axis=1)
                table[odd], offset[odd] = np.exp(own - peak[:, None]), peak + 0 * peak
        return table, offset

    def _banded(self) -> tuple[np.ndarray, np.ndarray]:
        """The stored values, and which cells of a (sites, bins) table they fill."""
        words, n_bins, starts = self
        assert starts is not None
        is_value = np.ones(len(words), bool)
        is_value[starts] = is_value[starts + 1] = False
        lows, widths = words[starts], words[starts + 1]
        runs = np.stack([lows, widths, n_bins - lows - widths], axis=1).ravel()
        band = np.repeat(np.tile([False, True, False], len(starts)), runs)
        return words[is_value].view("<f4"), band.reshape(-1, n_bins)
