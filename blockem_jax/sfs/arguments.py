"""The options of `blockem-sfs`, and the checks that they can pass before any data is read."""

import argparse
import importlib.metadata
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from blockem_jax.sfs.formats import FORMATS, output_paths
from blockem_jax.sfs.population import SUFFIXES, member_paths

# realSFS takes these in any case.
_REALSFS = {
    "-p": "--threads",
    "-cores": "--threads",
    "-sites": "--sites",
    "-nsites": "--max-sites",
    "-sfs": "--initial",
    "-maxiter": "--max-epochs",
    "-seed": "--seed",
}
_UNLIKE = {
    "-tole": "--tolerance bounds the gain still to come for each site, and not the last change",
    "-bootstrap": "--bootstrap resamples contigs or runs of sites, and writes the estimate first",
}


def _count(text: str) -> int:
    number = float(text)  # so that 1e6 will do
    if number < 1 or not number.is_integer():
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text}")
    return int(number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "blockem-sfs",
        description="Estimate a site frequency spectrum from ANGSD's SAF files.",
        epilog="realSFS's -fold 1, -P, -cores, -sites, -nSites, -sfs, -maxIter and -seed work too.",
    )
    add = parser.add_argument
    add("paths", nargs="+", metavar="SAF", help="any one of each population's three files")
    add("-o", "--output", help="a file to write; default: -, which is standard output")
    add("-f", "--format", choices=FORMATS, type=str.lower, help="default: winsfs, or npy for *.npy")
    add("--fold", action="store_true", help="estimate the folded spectrum")
    add("-fold", type=int, choices=(0, 1), dest="fold", help=argparse.SUPPRESS)
    add("--bootstrap", type=_count, metavar="N", help="write N replicates after the estimate")
    add("--bootstrap-sites", type=_count, metavar="N", help="resample runs of N sites, not contigs")
    add("-s", "--seed", type=int, default=0, help="for blocks and the bootstrap; default: 0")
    add("-t", "--threads", type=_count, metavar="N", help="the most cores to use; default: all")
    add("-v", "--verbose", action="count", default=0, help="report every epoch")
    add("--version", action="version", version=importlib.metadata.version("blockem_jax"))

    add = parser.add_argument_group("sites").add_argument
    add("-r", "--region", help="chr1, chr1:100-200 or chr1:100-, counting from 1")
    add("--sites", metavar="FILE", help="lines of a contig and a position, or a first and last one")
    add("--max-sites", type=_count, metavar="N", help="use only the first N")
    add("--stream", action="store_true", help="never load them; default: only if they are many")

    group = parser.add_argument_group("the fit")
    add, blocks = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add(
        "--solver",
        choices=("window", "auto", "squarem", "em"),
        type=str.lower,
        help="windowEM, or a way to the maximum; default: an early stop that suits the data",
    )
    add("-i", "--initial", metavar="SFS", help="a starting spectrum; default: uniform")
    add(
        "-l",
        "--tolerance",
        type=float,
        help="gain still to come, in nats a site; default: by the data",
    )
    add("--max-epochs", type=_count, default=2000, help="default: 2000")
    blocks("-b", "--block-size", type=_count, help="for windowEM: sites in a block")
    blocks("-B", "--blocks", type=_count, help="or their number; default: from the data")
    add("-w", "--window-size", type=_count, help="blocks in a window; default: from the data")
    add("--float64", action="store_true", help="compute in double precision")
    return parser


def _respelled(arguments: Sequence[str], parser: argparse.ArgumentParser) -> Iterator[str]:
    for word in arguments:
        if word.lower() in _UNLIKE:
            parser.error(f"realSFS's {word} has no exact match here: {_UNLIKE[word.lower()]}")
        yield _REALSFS.get(word.lower(), word)


def _why_unwritable(output: Path, inputs: Sequence[Path]) -> str | None:
    if output.is_dir():
        return "it is a folder"
    if output.exists() and not output.is_file():  # a pipe or a device
        return None
    if output.exists() and any(own.exists() and output.samefile(own) for own in inputs):
        return "it is one of the inputs"
    if output.name.endswith(SUFFIXES):
        return "that is the name of a SAF file"
    try:
        tempfile.TemporaryFile(dir=output.resolve().parent).close()
    except OSError as error:
        return f"its folder takes no new file ({error.strerror})"
    return None


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_intermixed_args(list(_respelled(arguments, parser)))
    if options.blocks or options.block_size or options.window_size:
        if options.solver not in (None, "window"):
            parser.error("blocks and windows need --solver window")
        options.solver = "window"
    if options.bootstrap_sites and not options.bootstrap:
        parser.error("--bootstrap-sites needs --bootstrap")
    options.output = output = None if options.output in (None, "-") else Path(options.output)
    options.format = options.format or ("npy" if output and output.suffix == ".npy" else "winsfs")
    if options.format == "dadi" and options.bootstrap and not output:
        parser.error("dadi reads one spectrum from a file, so its replicates need --output")
    inputs = [member for path in options.paths for member in member_paths(path)]
    inputs += [Path(options.sites)] if options.sites else []
    n_spectra = 1 + (options.bootstrap or 0)
    for path in output_paths(output, options.format, n_spectra) if output else []:
        if cause := _why_unwritable(path, inputs):
            parser.error(f"cannot write {path}: {cause}")
    return options
