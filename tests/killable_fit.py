"""A long fit with a checkpoint, for test_saving.py to kill."""

import sys

import blockem_jax as bem
from tests.support import overlapping


def run(checkpoint, **options):
    start, x = overlapping(bem.DiagonalGaussian, 900)
    solver = bem.BlockEM(policy=bem.Bandit())
    return bem.fit(start, x, solver, max_rounds=300, tol=None, checkpoint=checkpoint, **options)


if __name__ == "__main__":
    run(bem.Checkpoint(sys.argv[1], seconds=0), callback=lambda now: print(now.number, flush=True))
