"""The options of block EM, in small groups. All are traced, so that new values never recompile."""

import equinox as eqx
from jaxtyping import ArrayLike

from blockem_jax.data.options import as_interval, as_real


class Schedule(eqx.Module):
    """When blocks run.

    - `max_skip_rounds`: an eligible block never sits out more rounds than this in a row.
    - `full_refresh_interval`: every block runs this often. None turns refreshes off.
    - `schedule_wave_rounds`: rounds that reuse one selection, which saves them a pass.
    - `lookahead`: after an exact pass, score blocks by the gain now on offer, not their last one.
    - `restrict_rows`: on a large mixture, score rows only under the components that matter to them,
      and skip those to which no active one does.
    - `weight_tol`: lighter components lie dormant between refreshes.
    - `tie_tol`: scores this close, beyond rounding, count as tied.
    """

    max_skip_rounds: ArrayLike
    full_refresh_interval: ArrayLike
    schedule_wave_rounds: ArrayLike
    lookahead: ArrayLike
    restrict_rows: ArrayLike
    weight_tol: ArrayLike
    tie_tol: ArrayLike

    def __init__(
        self,
        *,
        max_skip_rounds: ArrayLike | None = 30,
        full_refresh_interval: ArrayLike | None = 30,
        schedule_wave_rounds: ArrayLike = 8,
        lookahead: bool = True,
        restrict_rows: bool = True,
        weight_tol: ArrayLike = 1e-4,
        tie_tol: ArrayLike = 0.0,
    ) -> None:
        self.max_skip_rounds = as_interval(max_skip_rounds, "max_skip_rounds", least=0)
        self.full_refresh_interval = as_interval(full_refresh_interval, "full_refresh_interval")
        self.schedule_wave_rounds = as_interval(schedule_wave_rounds, "schedule_wave_rounds")
        self.lookahead, self.restrict_rows = bool(lookahead), bool(restrict_rows)
        self.weight_tol = as_real(weight_tol, "weight_tol", high=1)
        self.tie_tol = as_real(tie_tol, "tie_tol")


class Safeguards(eqx.Module):
    """How proposals are checked, and when the fit gives up.

    - `objective_audit_interval`: rounds between exact objectives. None leaves only the last.
    - `escape_after_rejections`: after this many in a row, one full proposal is tried.
    - `stall_patience`: rounds in a row that must gain under `tol` before the fit may converge.
    - `accept_tolerance`: nats a row by which the objective may fall, beyond rounding.
    - `boundary_weight_step`: how far to go towards zeroing a weight; 1 - sqrt(eps) if None.
    """

    objective_audit_interval: ArrayLike
    escape_after_rejections: ArrayLike
    stall_patience: ArrayLike
    accept_tolerance: ArrayLike
    boundary_weight_step: ArrayLike | None

    def __init__(
        self,
        *,
        objective_audit_interval: ArrayLike | None = 30,
        escape_after_rejections: ArrayLike = 3,
        stall_patience: ArrayLike = 5,
        accept_tolerance: ArrayLike = 0.0,
        boundary_weight_step: ArrayLike | None = None,
    ) -> None:
        self.objective_audit_interval = as_interval(
            objective_audit_interval, "objective_audit_interval"
        )
        self.escape_after_rejections = as_interval(
            escape_after_rejections, "escape_after_rejections"
        )
        self.stall_patience = as_interval(stall_patience, "stall_patience")
        self.accept_tolerance = as_real(accept_tolerance, "accept_tolerance")
        self.boundary_weight_step = (
            None
            if boundary_weight_step is None
            else as_real(boundary_weight_step, "boundary_weight_step", high=1, open_low=True)
        )


class Freeze(eqx.Module):
    """Drop a component from the schedule for good once it has all but vanished.

    Its weight must stay under `weight_tol`, and change by under `weight_delta_tol`, for
    `freeze_patience` rounds in a row. The fit may then end short of EM's fixed point.
    """

    weight_tol: ArrayLike
    weight_delta_tol: ArrayLike
    freeze_patience: ArrayLike

    def __init__(
        self,
        *,
        weight_tol: ArrayLike = 1e-4,
        weight_delta_tol: ArrayLike = 1e-8,
        freeze_patience: ArrayLike = 3,
    ) -> None:
        self.weight_tol = as_real(weight_tol, "weight_tol", high=1)
        self.weight_delta_tol = as_real(weight_delta_tol, "weight_delta_tol")
        self.freeze_patience = as_interval(freeze_patience, "freeze_patience")
