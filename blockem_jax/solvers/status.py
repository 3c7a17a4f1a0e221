"""Why a fit stopped, and what became of each round."""

import enum
import inspect
import itertools
import traceback
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from blockem_jax.data.registry import saveable


@saveable
class Status(enum.IntEnum):
    """Why a fit stopped. Compare with `==`, which also works on batches and traced values."""

    CONVERGED = 0
    MAX_ROUNDS = 1
    INVALID_MARGINAL = 2
    Q_NOT_FINITE = 3
    NO_UPDATE = 4
    REJECTION_LIVELOCK = 5
    AUDIT_FAILED = 6
    INVALID_INPUT = 7
    INTERRUPTED = 8
    STOPPED_EARLY = 9
    NOT_STATIONARY = 10
    SADDLE = 11

    def __str__(self) -> str:
        return self.name

    @property
    def message(self) -> str:
        """What happened, and what to do about it."""
        return _MESSAGES[self]


# The status of a fit that nothing has stopped yet. No result has it.
RUNNING = -1

_MESSAGES = {
    Status.CONVERGED: "The estimated gain still to come is under tol. Lower tol to go further.",
    Status.MAX_ROUNDS: (
        "The fit used all its rounds before converging. Raise max_rounds, or fit again from "
        "result.model."
    ),
    Status.INVALID_MARGINAL: (
        "The log-likelihood is not finite: the model finds some row impossible. Drop that row, or "
        "start from a model that covers it."
    ),
    Status.Q_NOT_FINITE: (
        "The model's own Q is not finite. Check its `q`, in which 0 times -inf must count as 0."
    ),
    Status.NO_UPDATE: (
        "No admissible candidate with Q at least as high was found. See result.history.verdict for "
        "the reason, then check the M-step or selector, or use float64."
    ),
    Status.REJECTION_LIVELOCK: (
        "Several proposals in a row were rejected, and then a full one. Check the M-step, or take "
        "smaller steps in it."
    ),
    Status.AUDIT_FAILED: (
        "The exact objective fell short of what Q had certified, so the last audited model is "
        "returned. Check that the family's Q matches its density, or use EM()."
    ),
    Status.INVALID_INPUT: (
        "The data, weights, start or options are not valid. Run the same call outside jit and vmap "
        "for an error that names the cause."
    ),
    Status.INTERRUPTED: "The fit was stopped early. Fit again from result.model to carry on.",
    Status.STOPPED_EARLY: (
        "The validation score stopped rising, so the model that scored best is returned. Raise "
        "patience to go further."
    ),
    Status.NOT_STATIONARY: (
        "windowEM settled, but far from a fixed point of full EM, most likely because the rows are "
        "sorted. Shuffle them, or use window=n_blocks or the default solver."
    ),
    Status.SADDLE: (
        "Some components were the same at the start and still are, since EM cannot part them. "
        "Start from components that differ, as init gives."
    ),
}


def first_true(cases: list[tuple[ArrayLike, int]], otherwise: ArrayLike) -> Int[Array, ""]:
    code = jnp.asarray(otherwise, jnp.int32)
    for condition, value in reversed(cases):
        code = jnp.where(condition, int(value), code)
    return code


def has_failed(status: ArrayLike) -> Bool[Array, "..."]:
    """Running out of rounds or being stopped is not a failure."""
    stopped = (Status.MAX_ROUNDS, Status.INTERRUPTED, Status.STOPPED_EARLY, Status.NOT_STATIONARY)
    usable = (Status.CONVERGED, Status.SADDLE, *stopped)
    xp: Any = np if isinstance(status, Status) else jnp  # NumPy compiles nothing
    return ~xp.isin(xp.asarray(status, np.int32), xp.array(usable, np.int32))


class Verdict(enum.IntEnum):
    """What the gate made of a round. The first three after `NOT_RUN` are acceptances."""

    NOT_RUN = 0
    Q_CERTIFIED = 1  # Q did not fall
    OBJECTIVE_HELD = 2  # the exact objective did not fall
    FINITE = 3  # not an ascent step, so only checked for being finite
    UNAVAILABLE = 4
    CANDIDATE_NOT_FINITE = 5
    INADMISSIBLE = 6  # its Q or likelihood is not finite, or it left the parameter space
    Q_FELL = 7
    OBJECTIVE_FELL = 8
    OWN_Q_NOT_FINITE = 9
    AUDIT_FAILED = 10

    def __str__(self) -> str:
        return self.name


def is_accepted(verdict: Array) -> Bool[Array, "..."]:
    return (verdict > Verdict.NOT_RUN) & (verdict < Verdict.UNAVAILABLE)


class ConvergenceWarning(UserWarning):
    """A fit stopped for some reason other than convergence."""


def warn_caller(message: str) -> None:
    """A `ConvergenceWarning` from the user's own line, however deep in the library this runs."""
    here = inspect.currentframe()
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(here))
    own = itertools.takewhile(lambda name: name.startswith("blockem_jax."), modules)
    warnings.warn(message, ConvergenceWarning, stacklevel=len(list(own)) + 1)
