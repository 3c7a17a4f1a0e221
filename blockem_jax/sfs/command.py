"""The `blockem-sfs` command."""

import argparse
import contextlib
import gc
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import blockem_jax as bem
from blockem_jax import sfs
from blockem_jax.data.options import key_from_seed
from blockem_jax.sfs import planning
from blockem_jax.sfs.arguments import parse
from blockem_jax.sfs.formats import format_spectra
from blockem_jax.sfs.population import SUFFIXES, member_paths
from blockem_jax.sfs.spectrum import fold_sides
from blockem_jax.solvers.status import has_failed

_TO_THE_MAXIMUM = {"em": bem.EM, "squarem": bem.Squarem, "auto": bem.Auto}
_MAXIMUM = "the maximum of the likelihood"
_QUIET_SECONDS = 30.0


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _alive(doing: str) -> Iterator[None]:
    """A log has no progress bar, and one epoch over a genome can take many minutes."""
    done, began = threading.Event(), time.monotonic()

    def remind() -> None:
        while not (sys.stderr.isatty() or done.wait(_QUIET_SECONDS)):
            _say(f"Still {doing}, after {time.monotonic() - began:.0f} s")

    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _sites(options: argparse.Namespace) -> Any:
    with _alive("reading"):
        sites = sfs.read_saf(
            *options.paths,
            stream=options.stream or None,
            region=options.region,
            sites_file=options.sites,
            max_sites=options.max_sites,
            threads=options.threads,
        )
    _say(f"{len(sites):,} sites in {len(sites.contigs):,} contigs, with {sites.shape} bins")
    if len(sites) == options.max_sites:
        _say("Any further sites are left out, where realSFS would give more spectra for them.")
    if options.bootstrap and len(sites.contigs) < 2 and not options.bootstrap_sites:
        raise ValueError("One contig cannot be resampled. Give --bootstrap-sites.")
    return sites


def _method(options: argparse.Namespace, sites: Any) -> tuple[dict[str, Any], str]:
    """The options of the fit, and in words which estimate they make."""
    method: dict[str, Any]
    if options.solver is None:
        method = sfs.plan(sites)._asdict()
    elif options.solver in _TO_THE_MAXIMUM:
        method = {"solver": _TO_THE_MAXIMUM[options.solver]()}
    else:
        n_blocks = -(-len(sites) // options.block_size) if options.block_size else options.blocks
        method = {"solver": planning.windows_for(sites, n_blocks, options.window_size)}
    method |= {} if options.tolerance is None else {"tol": options.tolerance}
    if isinstance(solver := method["solver"], bem.WindowEM):
        return method, f"windowEM's, with {solver.n_blocks} blocks and a window of {solver.window}"
    if isinstance(method.get("tol"), bem.Change):
        return method, "an early stop, once an epoch gains under one nat"
    return method, _MAXIMUM


def _start(options: argparse.Namespace, shape: tuple[int, ...]) -> sfs.Spectrum:
    if options.initial is None:
        return sfs.Spectrum.uniform(shape, options.fold)
    counts = sfs.read_spectrum(options.initial, shape)
    if not options.fold and not counts[fold_sides(shape) > 0].any():
        raise ValueError(
            f"{options.initial} is a folded spectrum. Add --fold, or start from another."
        )
    return sfs.Spectrum(counts, options.fold)


def _reported(result: bem.Result, what: str) -> bem.Result:
    status = result.status
    _say(f"{what}: {status} after {result.rounds} epochs, {result.objective:.9g} nats a site")
    if status == bem.Status.INTERRUPTED:
        raise KeyboardInterrupt
    if has_failed(status):
        raise ValueError(status.message)
    if status != bem.Status.CONVERGED:
        _say("It has not converged. Raise --max-epochs, or try --solver auto.")
    return result


def _estimate(options: argparse.Namespace) -> list[np.ndarray]:
    def report(now: bem.Round) -> None:
        _say(f"Epoch {now.number}: {now.objective:.9g} nats a site, {now.seconds:.1f} s")

    sites = _sites(options)
    start, (shared, words) = _start(options, sites.shape), _method(options, sites)
    _say(f"The estimate is {words}.")
    shared |= {"max_rounds": options.max_epochs, "key": key_from_seed(options.seed)}
    shared |= {"callback": report, "progress": False} if options.verbose else {}
    with _alive("fitting"):
        result = _reported(bem.fit(start, sites, **shared), "Estimate")
    if words == _MAXIMUM:
        bound = np.asarray(result.history.remaining)[-1] * len(sites)
        _say(f"The maximum is at most {bound:.2g} nats higher, over all the sites.")
    spectra = [result.model.counts(len(sites))]
    if options.bootstrap:
        # From the same start: replicates that set out from the estimate would stop too near it.
        shared |= {"block_sites": options.bootstrap_sites}
        with _alive("fitting the replicates"):
            many = _reported(sfs.bootstrap(start, sites, options.bootstrap, **shared), "Bootstrap")
        pairs = zip(np.asarray(many.model.probabilities), many.details, strict=True)
        spectra += [sfs.Spectrum(cells).counts(total) for cells, total in pairs]
    return spectra


def _write(spectra: list[np.ndarray], options: argparse.Namespace) -> None:
    names = [member_paths(path)[0].name.removesuffix(SUFFIXES[0]) for path in options.paths]
    style = {"format": options.format, "folded": options.fold, "populations": names}
    if options.output:
        sfs.write_spectra(options.output, *spectra, **style)
    else:
        sys.stdout.buffer.write(format_spectra(spectra, **style))


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    if options.threads:
        os.environ["PJRT_NPROC"] = str(options.threads)  # XLA sizes its pool by this, at first use
    try:
        with (
            jax.enable_x64(options.float64),
            warnings.catch_warnings(action="ignore", category=bem.ConvergenceWarning),
        ):
            _write(_estimate(options), options)
    except (OSError, ValueError) as error:
        _say(f"blockem-sfs: error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def as_process() -> int:
    status = main()
    gc.freeze()  # or leaving would take a second, to look through all of JAX for cycles
    return status
