"""Working memory against the number of rows."""

from benchmarks import peers
from benchmarks.harness import isolated, print_header, print_row
from benchmarks.problems import Shape, blobs

ROW_COUNTS = (100_000, 1_000_000, 10_000_000)
SOLVERS = ("EM", "WindowEM", "BlockEM")


def working_mib(solver_name, rows):
    """Every buffer that the compiled fit allocates, besides its inputs."""
    import jax

    import blockem_jax as bem

    shape = Shape(1000, 8, 16, True)
    start = peers.to_mixture(blobs(shape, 0).start)
    x = jax.ShapeDtypeStruct((rows, shape.columns), "float32")
    solver = getattr(bem, solver_name)()
    program = jax.jit(lambda start, x: bem.fit(start, x, solver, max_rounds=100)).lower(start, x)
    sizes = program.compile().memory_analysis()
    return (sizes.temp_size_in_bytes + sizes.output_size_in_bytes) / 2**20


def run(rng, options):
    print_header("Working memory in MiB, D=8 K=16 full", "Rows", "The data", *SOLVERS)
    for rows in ROW_COUNTS:
        sizes = [isolated(working_mib, name, rows, limit_seconds=options.limit) for name in SOLVERS]
        print_row(f"{rows:,}", f"{rows * 32 / 2**20:.0f}", *(f"{size:.1f}" for size in sizes))
