"""Pictures of fits. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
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
from blockem_jax.data.preparation.reading import read
from blockem_jax.data.streams import Chunk
from blockem_jax.data.tables import collected

_MOST_POINTS = 20_000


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
) -> Axes:
    """`model` over the data `x`: curves for one column, and for two, ellipses at 1 and 2 widths.

    `columns` picks among those of a Gaussian or t, alone or in a `Product`; the default is its
    first two. Any other mixture must have a single column. Returns the axes `ax`, or new ones.
    """
    x = collected(x)
    family, values = model.groups[0], read(model, Chunk(x), "x").origin.unrounded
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
    colours = [f"C{label}" for label in np.asarray(model.predict(x))[every]]
    across, up = table[every].T
    ax.scatter(across, up, s=min(14, 1 + 5000 / len(colours)), c=colours, alpha=0.6, linewidths=0)
    angles = np.linspace(0, 2 * np.pi, 100)
    for number, (mean, matrix) in enumerate(zip(*shapes, strict=True)):
        ring = np.linalg.cholesky(matrix[chosen][:, chosen]) @ np.array(
            [np.cos(angles), np.sin(angles)]
        )
        for widths in (1, 2) if model.weights[number] > 0 else ():
            ax.plot(*(mean[chosen, None] + widths * ring), f"C{number}", linewidth=2 / widths)
    ax.set_ylabel(titles[1])
    return ax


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
    ax.plot(grid, whole[:, None] * np.asarray(model.posterior(grid)))
    ax.plot(grid, whole, "k", linewidth=1)
    ax.set_ylabel("density")
    return ax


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
    for family in dict.fromkeys(table["family"]):
        own = table["family"] == family
        ax.plot(table["n_components"][own], scores[own], "o-", label=family)
    ax.plot(
        table["n_components"][found.best_row],
        scores[found.best_row],
        "k*",
        markersize=14,
        label="chosen",
    )
    ax.legend()
    return ax


def spectrum(cells: Any, populations: Sequence[int] = (0, 1), ax: Axes | None = None) -> Axes:
    """`cells`, a `Spectrum` or an array of counts, summed over all but up to two `populations`.

    Returns the axes `ax`, or new ones.
    """
    table = np.asarray(getattr(cells, "probabilities", cells), float)
    kept = list(populations[:2]) if table.ndim > 1 else [0]
    table = np.einsum(table, list(range(table.ndim)), kept)
    table = np.ma.masked_less_equal(table, 1e-12 * table.max())
    label = "share of sites" if hasattr(cells, "probabilities") else "sites"
    ax = _axes(ax, xlabel=f"derived alleles in population {kept[-1]}")
    if table.ndim == 1:
        ax.bar(np.arange(len(table)), table.filled(0), log=True)
        ax.set_ylabel(label)
        return ax
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_ylabel(f"derived alleles in population {kept[0]}")
    plt.colorbar(
        ax.imshow(table, norm=LogNorm(), origin="lower", aspect="auto"), ax=ax, label=label
    )
    return ax
