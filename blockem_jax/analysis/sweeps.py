"""Choosing the number of components, and the family."""

import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm import tqdm

from blockem_jax.analysis.weighting import Weighting, WeightKind
from blockem_jax.data.arrays import Numbers
from blockem_jax.data.covariates import joined
from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.options import as_count, as_key
from blockem_jax.data.preparation.schema import Leeway
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.data.sources.base import TileOutput
from blockem_jax.data.streams import Chunk, DataLike
from blockem_jax.data.tables import collected
from blockem_jax.data.tiles import Tile, scan_tiles
from blockem_jax.data.writing import as_html, as_text
from blockem_jax.families.base import FamilyLike, Recipe
from blockem_jax.families.gaussian.structured import StructuredGaussian
from blockem_jax.families.stacks import normalise
from blockem_jax.fitting.chain_starts import starter_for
from blockem_jax.fitting.contest import Contest
from blockem_jax.fitting.host import progress_bar
from blockem_jax.fitting.ranking import Marks
from blockem_jax.fitting.restarts import fit_restarts
from blockem_jax.fitting.result import Result
from blockem_jax.fitting.starts import Starter
from blockem_jax.fitting.task import leeway_for
from blockem_jax.fitting.validation import read_validation, refuse_impossible
from blockem_jax.models.base import Scalar
from blockem_jax.models.markov.engine import chain_totals
from blockem_jax.models.markov.model import Chain, HiddenMarkov
from blockem_jax.models.mixture.form import resized
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.passes import all_scores, careful_kernels, pass_width
from blockem_jax.models.summary import criteria
from blockem_jax.numerics import buckets
from blockem_jax.numerics.control import is_traced, is_tracing, replace
from blockem_jax.numerics.elementary import weighted
from blockem_jax.programs.calls import program
from blockem_jax.solvers.status import ConvergenceWarning, Status, warn_caller

Criterion = Literal["bic", "aic", "icl", "held_out"]
# Every K up to this shares one compilation; beyond it, each doubling does.
_FIRST_WIDTH = 16


@saveable
@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """What `sweep` returns: one fit for each family and K.

    - `table`: their scores, as a dictionary of columns that `pandas.DataFrame` takes.
    - `results`: the `Result` for each row of the table.
    - `criterion`, `best_row`: the column by which they were ranked, and the row that won.
    """

    table: dict[str, list[Any]]
    results: list[Result]
    criterion: str
    best_row: int

    @property
    def best(self) -> Result:
        """The result that won."""
        return self.results[self.best_row]

    @property
    def model(self) -> Mixture:
        """The model that won."""
        return self.best.model

    def _marked(self) -> dict[str, list[Any]]:
        return {"": ["*" * (row == self.best_row) for row in range(len(self.results))]} | self.table

    def __repr__(self) -> str:
        return as_text(self._marked())

    def _repr_html_(self) -> str:
        return as_html(self._marked())


@under_any_mesh
def sweep(
    families: FamilyLike,
    x: DataLike,
    n_components: Iterable[int],
    *,
    key: PRNGKeyArray | None = None,
    n_restarts: int = 8,
    criterion: Criterion = "bic",
    validation: DataLike | None = None,
    sample_weight: Numbers | None = None,
    weight_kind: WeightKind | None = None,
    labels: Numbers | None = None,
    covariates: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Sweep:
    """Fit `x` with each K in `n_components`, rank the fits, and return them as a `Sweep`.

        model = bem.sweep([bem.Gaussian, bem.DiagonalGaussian], x, range(1, 9)).model

    - `families`: a family as `init` takes it, or a list of them to compare. `StructuredGaussian`
      with no structure stands for all fourteen.
    - `criterion`: the lowest wins, or for "held_out" the highest likelihood of `validation`. As in
      `best`, failed fits and spikes on a few rows lose to all others.
    - `weight_kind` says what `sample_weight` holds, which sets the number of rows in the criteria:
      "counts" of repeated rows, or "sampling" weights. Whole numbers are counts unless it says
      otherwise.
    - `progress` forces the bar on or off.
    - `key`, `n_restarts`, `labels`, `covariates` and any other `options`, such as `moves`, go to
      `fit_restarts`.
    """
    if criterion not in ("bic", "aic", "icl", "held_out"):
        raise ValueError(f"criterion must be 'bic', 'aic', 'icl' or 'held_out', not {criterion!r}.")
    if criterion == "held_out" and validation is None:
        raise ValueError("criterion='held_out' needs validation data.")
    if not isinstance(n_components, Iterable):
        raise TypeError(
            f"n_components must list the sizes to try, such as range(1, {n_components})."
        )
    if is_traced((x, key)) or is_tracing():
        raise TypeError(
            "sweep returns models of unlike shapes, so it cannot run under a transform."
        )
    sizes = sorted({as_count(size, "Each of n_components") for size in n_components})
    given = families if isinstance(families, list) else [families]
    families = [own for family in given for own in _each_structure(family, options)]
    if not sizes or not families:
        raise ValueError("sweep needs at least one family and one number of components.")
    for_fit = {
        name: options.pop(name)
        for name in inspect.signature(fit_restarts).parameters
        if name in options
    }
    for_fit |= {"n_restarts": n_restarts, "key": as_key(key), "progress": False}
    chunk, validation = (
        Chunk(collected(joined(x, covariates)), sample_weight, labels),
        collected(validation),
    )
    leeway = leeway_for(for_fit.get("solver"), validation, for_fit["key"])
    leeway = leeway if for_fit.get("mesh") is None else Leeway.NONE
    n_fits = as_count(n_restarts, "n_restarts")
    entries, results = [], []
    held_rows: list[Any] = []
    with progress_bar(progress, len(families) * len(sizes), "fit") as bar:
        for family in families:
            widest = starter_for(
                family, chunk, sizes[-1], "callback" in for_fit, leeway, n_fits, **options
            )
            rows, held = widest.rows, None
            n_rows = float(Weighting.of(rows, weight_kind).n_rows)
            if validation is not None:
                held = read_validation(widest.template, validation, rows, widest.form)
            starters = list(_starters(widest, sizes))
            fits = _fitted(
                starters, for_fit | {k: options[k] for k in {"method"} & set(options)}, bar
            )
            for starter, size, result in zip(starters, sizes, fits, strict=True):
                working = starter.form.working(result.model)
                scores = _criteria(replace(result, model=working), rows, n_rows, held)
                entries.append({"family": _name(family), "n_components": size} | scores)
                results.append(result)
                held_rows.append((working, held))
    table = {name: [entry[name] for entry in entries] for name in entries[0]}
    loss = np.nan_to_num(
        np.array(table[criterion]) * (-1 if criterion == "held_out" else 1), nan=np.inf
    )
    row = int(np.lexsort((loss, [int(Marks.of(result).demerits) for result in results]))[0])
    if criterion == "held_out" and table[criterion][row] == -np.inf:
        refuse_impossible(*held_rows[row])
    if (status := results[row].status) != Status.CONVERGED and for_fit.get("tol", 0) is not None:
        warn_caller(f"The best fit stopped with {status}. {status.message}")
    return Sweep(table, results, criterion, row)


def _each_structure(family: Any, options: dict[str, Any]) -> list[Any]:
    recipe = Recipe(family, {}) if isinstance(family, type) else family
    if (
        getattr(recipe, "family", None) is not StructuredGaussian
        or "structure" in recipe.options | options
    ):
        return [family]
    return [
        StructuredGaussian.using(structure=own, **recipe.options)
        for own in StructuredGaussian.STRUCTURES
    ]


def _fitted(starters: list[Starter], options: dict[str, Any], bar: tqdm) -> list[Result]:
    """The best fit for each size. Those that differ by one component then start each other."""
    contests, results = [], []
    for starter in starters:
        call = inspect.signature(fit_restarts).bind(starter, starter.rows, **options)
        call.apply_defaults()
        contests.append(Contest(**call.arguments))
        results.append(_unless_interrupted(contests[-1].winner()))
        bar.update()
    are_mixtures = isinstance(starters[0], Starter)  # whose moves can add or drop a component
    upwards = list(itertools.pairwise(range(len(starters) * are_mixtures)))
    for source, target in upwards + [pair[::-1] for pair in reversed(upwards)]:
        size, room = starters[source].template.n_components, results[target].model.n_components
        if abs(size - starters[target].template.n_components) == 1 and size <= room:
            seed = resized(results[source].model, room)
            results[target] = _unless_interrupted(
                contests[target].challenged(results[target], seed, 1)
            )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return [contest.finished(result) for contest, result in zip(contests, results, strict=True)]


def _unless_interrupted(result: Result) -> Result:
    if result.status == Status.INTERRUPTED:
        raise KeyboardInterrupt
    return result


def _starters(widest: Starter, sizes: list[int]) -> Iterator[Starter]:
    """A starter for each size, padded so that many have one shape."""
    labels = widest.rows.source.held.labels
    if labels is not None and int(labels.max()) >= sizes[0]:
        raise ValueError(f"labels name more components than {sizes[0]}, the fewest in the sweep.")
    widths = [*sizes[:-1], widest.form.working(widest.template).n_components]
    for size in sizes:
        limit = max(_FIRST_WIDTH, buckets.rounded_up(size))
        width = max(n for n in widths if n <= limit) if widest.can_widen else size
        yield widest.narrowed(size, width)


def _criteria(result: Result, rows: Rows, n_rows: float, held: Rows | None) -> dict[str, Any]:
    model, scale = result.model, n_rows / float(rows.total_weight)
    log_likelihood, doubt = (scale * float(total) for total in _totals(model, rows.bare()))
    scores = criteria(log_likelihood, int(model.n_parameters), n_rows)
    scores["icl"] = scores["bic"] + 2 * doubt
    if held is not None:
        scores["held_out"] = float(_totals(model, held.bare())[0] / held.total_weight)
    health = {"collapsed": int(np.sum(np.asarray(result.collapsed))), "spiked": bool(result.spiked)}
    return scores | {"status": str(result.status)} | health


@program
def _totals(model: Mixture | HiddenMarkov, rows: Rows) -> tuple[Scalar, Scalar]:
    """The log-likelihood, and how far below it that of the likeliest labels lies."""
    if isinstance(model, HiddenMarkov):
        return chain_totals(model, rows)
    kernels = careful_kernels(model)

    def body(tile: Tile) -> TileOutput:
        scores = all_scores(kernels, tile.values, tile.labels)
        _, whole = normalise(scores)
        parts = (whole, whole - jnp.max(scores, axis=0))
        return TileOutput(tuple(jnp.sum(weighted(tile.weights, part)) for part in parts))

    return scan_tiles(body, rows, pass_width(kernels, [model.n_components])).total


def _name(family: Any) -> str:
    if isinstance(family, Chain):
        return f"HiddenMarkov of {_name(family.family)}"
    if isinstance(family, Recipe):
        shown = (
            k if v is True else f"{k}={v!s}" if np.isscalar(v) else k
            for k, v in family.options.items()
        )
        return f"{family.family.__name__}({', '.join(shown)})"
    if isinstance(family, Mapping | tuple):
        return " x ".join(map(_name, family.values() if isinstance(family, Mapping) else family))
    return getattr(family, "__name__", type(family).__name__)
