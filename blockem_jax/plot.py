"""Pictures of fits. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from blockem_jax.data.streams import DataLike
from blockem_jax.families.base import Family

try:
    import matplotlib.pyplot as plt
except ImportError as error:
    raise ImportError(
        "blockem_jax.plot needs matplotlib: pip install 'blockem_jax[plot]'"
    ) from error
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

import blockem_jax as bem
from blockem_jax.data.covariates import joined, outcomes
from blockem_jax.data.preparation.reading import read
from blockem_jax.data.streams import Chunk
from blockem_jax.data.tables import collected
from blockem_jax.families import naming
from blockem_jax.models.mixture.parameters import without_membership
from blockem_jax.sfs.spectrum import fold_sides

_MOST_POINTS = 20_000
_LEAST_SITES, _LEAST_SHARE = 0.5, 1e-7
_MOST_COLOURS = 10  # beyond which they repeat, and a legend would mislead
_MOST_PROFILE_ROWS = 200


def _axes(ax: Axes | None, whole_x: bool = True, **labels: str) -> Axes:
    ax = ax or plt.subplots(layout="constrained")[1]
    if whole_x:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(**labels)
    return ax


def objective(fits: Any, ax: Axes | None = None) -> Axes:
    """The objective against rounds, for `fits`: one result, or a dictionary of them by name.

    For time in place of rounds, give the list that `fit(..., callback=rounds.append)` filled.
    Returns the axes `ax`, or new ones.
    """
    named = fits if isinstance(fits, Mapping) else {None: fits}
    kinds = {isinstance(fit, bem.Result) for fit in named.values()}
    if len(kinds) != 1:
        raise ValueError("Give results, or lists of rounds from a callback, but not both.")
    by_round = kinds.pop()
    ax = _axes(
        ax, by_round, xlabel="round" if by_round else "seconds", ylabel="objective, nats a row"
    )
    for name, fit in named.items():
        if by_round:
            values = np.asarray(fit.history.objective).T
            ax.plot(1 + np.arange(len(values)), values, label=name)
        else:
            ax.plot([now.seconds for now in fit], [now.objective for now in fit], label=name)
    ax.ticklabel_format(axis="y", useOffset=False)
    if isinstance(fits, Mapping):
        ax.legend()
    return ax


def schedule(result: bem.Result, ax: Axes | None = None) -> Axes:
    """Which components each round of a block EM `result` updated, coloured by their gain.

    Returns the axes `ax`, or new ones.
    """
    receipt: Any = result.history.receipt
    if not hasattr(receipt, "active"):
        raise ValueError("Only a fit by BlockEM has a schedule.")
    active, gains = (
        np.asarray(a)[: int(result.rounds)].T for a in (receipt.active, receipt.block_gains)
    )
    top = max(gains.max(initial=0), 1e-30)
    shown = np.ma.masked_where(~active, np.maximum(gains, 1e-10 * top))
    ax = _axes(ax, xlabel="round", ylabel="component")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    mesh = ax.pcolormesh(
        1 + np.arange(active.shape[1]),
        np.arange(len(active)),
        shown,
        norm=LogNorm(),
        shading="nearest",
    )
    plt.colorbar(mesh, ax=ax, label="gain in Q, nats a row")
    return ax


def density(
    model: bem.Mixture,
    x: DataLike,
    columns: Sequence[Hashable] | None = None,
    ax: Axes | None = None,
    *,
    covariates: Any = None,
) -> Axes:
    """`model` over the data `x`: curves for one column, and for two, ellipses at 1 and 2 widths.

    `columns` picks among those of a Gaussian or t, alone or in a `Product`; the default is its
    first two. Any other mixture must have a single column. `covariates` is as in `fit`.
    Returns the axes `ax`, or new ones.
    """
    x, whole, model = collected(joined(x, covariates)), model, without_membership(model)
    family, values = model.groups[0], read(model, Chunk(outcomes(x)), "x").origin.unrounded
    if isinstance(family, bem.Product):
        pairs = zip(family.part_names, family.parts, strict=True)
        found = [(name, part) for name, part in pairs if _shapes(part) is not None]
        if not found:
            raise ValueError("This Product has no Gaussian or StudentT part to draw.")
        wanted = (entry for entry in found if columns and columns[0] in (entry[1].columns or ()))
        name, family = next(wanted, found[0])
        values = values[name]
    shapes = _shapes(family) if len(model.groups) == 1 else None
    if not hasattr(values, "shape") or (shapes is None and values.shape[1] > 1):
        raise ValueError("density draws Gaussians or StudentT, or any mixture over one column.")
    names = list(family.columns or range(values.shape[1]))
    if unknown := [column for column in columns or () if column not in names]:
        raise ValueError(f"The model has no column {unknown[0]!r} to draw. Choose from {names}.")
    chosen = [names.index(column) for column in (columns or names)[:2]]
    titles = [f"column {names[n]}" if family.columns is None else str(names[n]) for n in chosen]
    ax, table = _axes(ax, False, xlabel=titles[0]), np.asarray(values)[:, chosen]
    if len(chosen) == 1:
        return _curves(
            ax,
            model
            if family is model.groups[0] and len(names) == 1
            else _marginal(model, family, chosen),
            table,
        )
    assert shapes is not None
    every = slice(None, None, -(-len(table) // _MOST_POINTS))
    colours = [f"C{label}" for label in np.asarray(whole.predict(x))[every]]
    across, up = table[every].T
    ax.scatter(across, up, s=min(14, 1 + 5000 / len(colours)), c=colours, alpha=0.6, linewidths=0)
    angles = np.linspace(0, 2 * np.pi, 100)
    for number, (mean, matrix) in enumerate(zip(*shapes, strict=True)):
        ring = np.linalg.cholesky(matrix[chosen][:, chosen]) @ np.array(
            [np.cos(angles), np.sin(angles)]
        )
        for widths in (1, 2) if model.weights[number] > 0 else ():
            style: Any = {"linewidth": 2 / widths, "label": _title(model, number) * (widths == 1)}
            ax.plot(*(mean[chosen, None] + widths * ring), f"C{number}", **style)
    ax.set_ylabel(titles[1])
    return _with_legend(ax, model)


def _title(model: bem.Mixture, number: int) -> str:
    return f"{number} ({float(model.weights[number]):.0%})"


def _with_legend(ax: Axes, model: bem.Mixture) -> Axes:
    if model.n_components <= _MOST_COLOURS:
        ax.legend(title="component")
    return ax


def profiles(model: bem.Mixture, ax: Axes | None = None) -> Axes:
    """What marks out each component of `model`: one line of points for each.

    A category shows its probability. A column of numbers shows the component's mean, on a scale
    from the lowest such mean to the highest. Returns the axes `ax`, or new ones.
    """
    if isinstance(model.components, tuple):
        raise ValueError("profiles needs components of one family, or one Product.")
    rows = [row for own in naming.leaf_families(model.components) for row in _profile(own)]
    if not 0 < len(rows) <= _MOST_PROFILE_ROWS or np.ndim(rows[0][1]) != 1:
        raise ValueError(
            f"profiles draws from 1 to {_MOST_PROFILE_ROWS} categories and means, and this model "
            f"has {len(rows)}. Use its summary."
        )
    if ax is None:
        ax = plt.subplots(figsize=(7, 1.5 + 0.26 * len(rows)), layout="constrained")[1]
    titles, values = zip(*rows, strict=True)
    for number, own in enumerate(np.transpose(values)):
        ax.plot(own, range(len(rows)), "o-", linewidth=0.8, label=_title(model, number))
    has_means = any(title.endswith(")") for title in titles)
    ax.set_yticks(range(len(rows)), titles, parse_math=False)
    ax.set(xlim=(-0.03, 1.03), ylim=(len(rows) - 0.5, -0.5))
    ax.set_xlabel("probability" + ", or mean within the range shown" * has_means)
    ax.grid(axis="y", color="0.92")
    ax.legend(title="component", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _profile(family: Any) -> Iterator[tuple[str, np.ndarray]]:
    shown = ("probabilities", "probability", "mean", "location", "rate")
    name = next((name for name in shown if hasattr(getattr(family, name, None), "shape")), None)
    if name is None:
        return
    table = np.asarray(getattr(family, name), float)
    table = 1 / table if isinstance(family, bem.Exponential) else table
    for place, column in enumerate(family.columns or [f"column {n}" for n in range(family.dim)]):
        own = table[..., place, :] if isinstance(family, bem.Categorical) else table[..., place]
        if isinstance(family, bem.Categorical):
            labels = family.categories[place] if family.categories else range(own.shape[-1])
            pairs = [(f"{column}: {label}", own[..., n]) for n, label in enumerate(labels)]
            yield from pairs[len(pairs) == 2 :]  # of two, one says it all
        elif name.startswith("probabilit"):
            yield str(column), own
        else:
            low, high = own.min(), own.max()
            yield f"{column} ({low:.4g} to {high:.4g})", (own - low) / (high - low or 1)


def _shapes(family: Family) -> tuple[np.ndarray, np.ndarray] | None:
    if isinstance(family, bem.StudentT):
        return np.asarray(family.mean, float), np.asarray(family.scale, float)
    if isinstance(family, bem.Gaussian | bem.DiagonalGaussian | bem.SphericalGaussian):
        return np.asarray(family.mean, float), np.asarray(family.covariance_matrix, float)
    return None


def _marginal(model: bem.Mixture, family: Family, chosen: list[int]) -> bem.Mixture:
    shapes = _shapes(family)
    assert shapes is not None
    mean, matrix = shapes
    parts = mean[:, chosen], matrix[:, chosen][:, :, chosen]
    return bem.Mixture(
        model.weights,
        bem.StudentT(*parts, family.df)
        if isinstance(family, bem.StudentT)
        else bem.Gaussian(*parts),
    )


def _curves(ax: Axes, model: bem.Mixture, table: np.ndarray) -> Axes:
    seen = table[~np.isnan(table)]
    grid, bins = np.linspace(seen.min(), seen.max(), 400), "rice"
    if not np.all(model.schema.supports(grid[:, None].astype(np.float32))):  # counts
        grid = np.arange(seen.min(), seen.max() + 1)
        bins = np.r_[grid, grid[-1] + 1] - 0.5
    ax.hist(seen, bins, density=True, color="0.85")
    whole = np.exp(model.log_prob(grid))
    for number, share in enumerate(np.asarray(model.posterior(grid)).T):
        ax.plot(grid, whole * share, label=_title(model, number))
    ax.plot(grid, whole, "k", linewidth=1, label="all")
    ax.set_ylabel("density")
    return _with_legend(ax, model)


def population(
    result: bem.Result, parameter: Callable[[Any], Any] | None = None, ax: Axes | None = None
) -> Axes:
    """A windowEM `result`: each block's last estimate, the rolling average and the final value.

    `parameter` picks numbers from a model. The default is the mixture's weights.
    Returns the axes `ax`, or new ones.
    """
    if not isinstance(result.details, bem.Population):
        raise ValueError("Only a fit by WindowEM has a population.")
    if parameter is None and not isinstance(result.model, bem.Mixture):
        raise ValueError("Give `parameter`, a function that picks numbers from the model.")
    pick = parameter or (lambda model: model.weights)
    blocks = np.arange(len(jax.tree.leaves(result.details.windows)[0]))
    own, rolling = (
        np.reshape(jax.vmap(pick)(stack), (len(blocks), -1)).T
        for stack in (result.details.estimates, result.details.windows)
    )
    ax = _axes(ax, xlabel="block", ylabel="weight" if parameter is None else "estimate")
    for number, final in enumerate(np.ravel(pick(result.model))):
        colour, hide = f"C{number}", "_" * bool(number)
        ax.plot(blocks, own[number], ".", color=colour, label=f"{hide}one block")
        ax.plot(blocks, rolling[number], color=colour, label=f"{hide}window")
        ax.axhline(final, color=colour, linestyle=":", label=f"{hide}result")
    ax.legend()
    return ax


def sweep(found: bem.Sweep, criterion: str | None = None, ax: Axes | None = None) -> Axes:
    """A `criterion` against K for each family in the sweep `found`, by default the one it used.

    Spikes, which would set the scale, are left out. Returns the axes `ax`, or new ones.
    """
    criterion = criterion or found.criterion
    table = {name: np.array(column) for name, column in found.table.items()}
    label = "held-out log-likelihood a row" if criterion == "held_out" else criterion.upper()
    ax = _axes(ax, xlabel="components", ylabel=label)
    scores = np.where(table["spiked"] & ~table["spiked"].all(), np.nan, table[criterion])
    for number, family in enumerate(dict.fromkeys(table["family"])):
        own, style = table["family"] == family, "o-" if number < _MOST_COLOURS else "s--"
        label = family.removeprefix("StructuredGaussian(structure=")
        label = family if label == family else label[:3]
        ax.plot(table["n_components"][own], scores[own], style, label=label)
    ax.plot(
        table["n_components"][found.best_row],
        scores[found.best_row],
        "k*",
        markersize=14,
        label="chosen",
    )
    ax.legend(ncols=1 + len(set(table["family"])) // 8, fontsize="small")
    return ax


def spectrum(
    cells: Any,
    populations: Sequence[int] = (0, 1),
    ax: Axes | None = None,
    *,
    folded: bool | None = None,
) -> Axes:
    """`cells`, a `Spectrum` or an array of counts, summed over all but up to two `populations`.

    Cells with under half a site, or 1e-7 of the largest share, are left blank. Whether
    counts are `folded` is told from their empty half unless given. Returns `ax`, or new axes.
    """
    is_model = hasattr(cells, "probabilities")
    table = np.asarray(cells.probabilities if is_model else cells, float)
    if folded is None:
        folded = cells.folded if is_model else not table[fold_sides(table.shape) > 0].any()
    kept = list(populations[:2]) if table.ndim > 1 else [0]
    table = np.einsum(table, list(range(table.ndim)), kept)
    are_counts = not is_model and table.sum() > 1.5
    least = _LEAST_SITES if are_counts else _LEAST_SHARE * table.max()
    table = np.ma.masked_less(table, least)
    label, alleles = "sites" if are_counts else "share of sites", "minor" if folded else "derived"
    ax = _axes(ax, xlabel=f"{alleles} alleles in population {kept[-1]}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if table.ndim == 1:
        ax.bar(np.arange(len(table)), table.filled(0), log=True)
        ax.set_ylabel(label)
        return ax
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_ylabel(f"{alleles} alleles in population {kept[0]}")
    image = ax.imshow(table, norm=LogNorm(), origin="lower", aspect="auto", interpolation="nearest")
    plt.colorbar(image, ax=ax, label=label)
    return ax
