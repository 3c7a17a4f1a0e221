"""The `blockem-sfs` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import blockem_jax as bem
from blockem_jax import sfs
from blockem_jax.sfs.formats import FORMATS, format_spectra
from blockem_jax.sfs.spectrum import fold_sides
from blockem_jax.solvers.status import has_failed

_BLOCKS, _WINDOW = 500, 100
_SOLVERS = {"window": bem.WindowEM, "em": bem.EM, "squarem": bem.Squarem, "auto": bem.Auto}


def _count(text: str) -> int:
    number = float(text)  # so that 1e6 will do
    if number < 1 or not number.is_integer():
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text}")
    return int(number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "blockem-sfs", description="Estimate a site frequency spectrum from ANGSD's SAF files."
    )
    add, blocks = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("paths", nargs="+", metavar="SAF", help="any one of each population's three files")
    add("-o", "--output", type=Path, help="a file to write in place of standard output")
    add(
        "-f",
        "--format",
        choices=FORMATS,
        type=str.lower,
        help="default: winsfs, or npy for -o *.npy",
    )
    add(
        "-i", "--initial", metavar="SFS", help="a starting spectrum in any format; default: uniform"
    )
    add("--fold", action="store_true", help="estimate the folded spectrum, as realSFS -fold 1 does")
    add("--bootstrap", type=_count, metavar="N", help="write N replicates after the estimate")
    add("--bootstrap-sites", type=_count, metavar="N", help="resample runs of N sites, not contigs")
    add(
        "--solver", choices=list(_SOLVERS), default="window", type=str.lower, help="default: window"
    )
    blocks("-b", "--block-size", type=_count, help="sites in a block")
    blocks("-B", "--blocks", type=_count, help=f"default: {_BLOCKS}")
    add("-w", "--window-size", type=_count, help=f"blocks in a window; default: {_WINDOW}")
    add(
        "-l",
        "--tolerance",
        type=float,
        help="gain still to come, in nats a site; default: 1e-5 for windows, else 1e-7",
    )
    add("--max-epochs", type=_count, default=1000, help="default: 1000")
    add("-s", "--seed", type=int, default=0, help="for blocks and the bootstrap; default: 0")
    add(
        "--stream", action="store_true", help="never load the sites; default: only if they are many"
    )
    add("--float64", action="store_true", help="compute in double precision")
    add("-v", "--verbose", action="count", default=0, help="report every epoch")
    return parser


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _solver(options: argparse.Namespace, n_sites: int) -> Any:
    if options.solver != "window":
        return _SOLVERS[options.solver]()
    n_blocks = -(-n_sites // options.block_size) if options.block_size else options.blocks
    n_blocks = n_blocks or min(_BLOCKS, n_sites)
    return bem.WindowEM(n_blocks, options.window_size or min(_WINDOW, n_blocks))


def _start(options: argparse.Namespace, shape: tuple[int, ...]) -> sfs.Spectrum:
    if options.initial is None:
        return sfs.Spectrum.uniform(shape, options.fold)
    counts = sfs.read_spectrum(options.initial, shape)
    if not options.fold and not counts[fold_sides(shape) > 0].any():
        raise ValueError(
            f"{options.initial} is a folded spectrum. Add --fold, or start from another."
        )
    return sfs.Spectrum(counts, options.fold)


def _reported(result: bem.Result, what: str) -> Any:
    status = result.status
    _say(f"{what}: {status} after {result.rounds} epochs, {result.objective:.9g} nats a site")
    if status == bem.Status.INTERRUPTED:
        raise KeyboardInterrupt
    if has_failed(status):
        raise ValueError(status.message)
    if status != bem.Status.CONVERGED:
        _say("It has not converged. Raise --max-epochs, or try --solver auto.")
    return result.model


def _estimate(options: argparse.Namespace) -> list[np.ndarray]:
    def report(now: bem.Round) -> None:
        _say(f"Epoch {now.number}: {now.objective:.9g} nats a site, {now.seconds:.1f} s")

    sites = sfs.read_saf(*options.paths, stream=options.stream or None)
    _say(f"{len(sites):,} sites in {len(sites.contigs):,} contigs, with {sites.shape} bins")
    if options.bootstrap and len(sites.contigs) < 2 and not options.bootstrap_sites:
        raise ValueError("One contig cannot be resampled. Give --bootstrap-sites.")
    start, solver = _start(options, sites.shape), _solver(options, len(sites))
    fit_key, draw_key = jax.random.split(jax.random.key(options.seed))
    tol = options.tolerance
    if tol is None:  # windows smooth by stopping early; the other solvers are for the maximum
        tol = 1e-5 if options.solver == "window" else 1e-7
    shared: dict[str, Any] = {"max_rounds": options.max_epochs, "tol": tol}
    shared |= {"callback": report, "progress": False} if options.verbose else {}
    spectra = [_reported(bem.fit(start, sites, solver, key=fit_key, **shared), "Estimate")]
    if options.bootstrap:
        # From the same start: replicates that set out from the estimate would stop too near it.
        shared |= {"key": draw_key, "block_sites": options.bootstrap_sites, "solver": solver}
        stack = _reported(sfs.bootstrap(start, sites, options.bootstrap, **shared), "Bootstrap")
        spectra += [sfs.Spectrum(cells) for cells in stack.probabilities]
    return [spectrum.counts(len(sites)) for spectrum in spectra]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    if options.solver != "window" and (options.blocks or options.block_size or options.window_size):
        parser.error("blocks and windows need --solver window")
    if options.bootstrap_sites and not options.bootstrap:
        parser.error("--bootstrap-sites needs --bootstrap")
    output = options.output
    if output and (not output.parent.is_dir() or output.is_dir()):
        parser.error(f"cannot write {output}: it must be a file in a folder that exists")
    kind = options.format or ("npy" if output and output.suffix == ".npy" else "winsfs")
    try:
        with (
            jax.enable_x64(options.float64),
            warnings.catch_warnings(action="ignore", category=bem.ConvergenceWarning),
        ):
            spectra = _estimate(options)
        if output:
            sfs.write_spectra(output, *spectra, format=kind, folded=options.fold)
        else:
            sys.stdout.buffer.write(format_spectra(spectra, kind, options.fold))
    except (OSError, ValueError) as error:
        _say(f"blockem-sfs: error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
