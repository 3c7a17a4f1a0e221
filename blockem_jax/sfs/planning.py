"""Which estimate to make of a spectrum, from the numbers of sites and cells.

At low depth, neighbouring cells can hardly be told apart, and the last few nats on the way to the
maximum only fit noise. So by default a fit stops short of it.
"""

import math
from typing import NamedTuple

import numpy as np

from blockem_jax.fitting.stopping import Change
from blockem_jax.fitting.task import TOL
from blockem_jax.sfs.reading import SiteStream
from blockem_jax.sfs.sites import Sites
from blockem_jax.solvers.auto import Auto
from blockem_jax.solvers.base import Solver
from blockem_jax.solvers.window import WindowEM

# A window with fewer sites for each cell loses the rare cells, and is too noisy to settle.
_WINDOW_SITES_FOR_A_CELL = 400
_WINDOWS_IN_AN_EPOCH = 5
# With fewer cells there is little noise to fit, and an early stop only leaves a bias.
_FEWEST_CELLS = 10
_FEWEST_BLOCK_SITES, _MOST_BLOCKS = 2000, 500
# For all the sites together: the gain of an epoch, and the gain that windows may leave.
_LEAST_NATS, _WINDOW_NATS = 1.0, 10.0
_FINEST = 1e-7  # that float32 shows, for a site


class Plan(NamedTuple):
    """The `solver` and the `tol` to give to `fit` or `bootstrap`."""

    solver: Solver
    tol: float | Change


def windows_for(
    sites: Sites | SiteStream, n_blocks: int | None = None, window: int | None = None
) -> WindowEM:
    """A `window` of more than all the blocks has the same fixed point as one of all."""
    n_sites = len(sites)
    usual = int(np.clip(n_sites // _FEWEST_BLOCK_SITES, 2 * _WINDOWS_IN_AN_EPOCH, _MOST_BLOCKS))
    n_blocks = min(n_blocks or (_MOST_BLOCKS if window else usual), n_sites)
    share = max(1 / _WINDOWS_IN_AN_EPOCH, _window_sites(sites) / n_sites)
    return WindowEM(n_blocks, min(window or math.ceil(share * n_blocks), n_blocks))


def _window_sites(sites: Sites | SiteStream) -> int:
    return _WINDOW_SITES_FOR_A_CELL * math.prod(sites.shape)


def plan(sites: Sites | SiteStream) -> Plan:
    """The estimate that `blockem-sfs` makes by default, for these `sites`.

    solver, tol = sfs.plan(sites)
    result = bem.fit(sfs.Spectrum.uniform(sites.shape), sites, solver, tol=tol)
    """
    if math.prod(sites.shape) < _FEWEST_CELLS:
        return Plan(Auto(), TOL)
    if len(sites) >= _WINDOWS_IN_AN_EPOCH * _window_sites(sites):
        return Plan(windows_for(sites), float(np.clip(_WINDOW_NATS / len(sites), _FINEST, TOL)))
    return Plan(Auto(), Change(_LEAST_NATS / len(sites)))
