"""Block EM against EM, on gradient components of which only a few are hard."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import blockem_jax as bem
from benchmarks.converge import MARGIN
from benchmarks.harness import print_header, print_row, time_calls

ROWS, COMPONENTS, HARD_PAIRS = 40_000, 32, 2


class Logistic(eqx.Module):
    location: jax.Array
    log_scale: jax.Array

    def log_prob(self, row):
        z = jnp.abs(row - self.location) * jnp.exp(-self.log_scale)
        return -jnp.sum(z + 2 * jnp.log1p(jnp.exp(-z)) + self.log_scale)


def problem(rng):
    centres = 30.0 * np.transpose(np.unravel_index(rng.permutation(36)[:COMPONENTS], (6, 6)))
    centres[:HARD_PAIRS] = centres[-HARD_PAIRS:] + 2
    sources = np.r_[centres, centres[:HARD_PAIRS]]
    x = rng.logistic(sources[rng.integers(len(sources), size=ROWS)])
    modules = Logistic(
        jnp.float32(centres + 0.5 * rng.normal(size=centres.shape)), jnp.zeros(centres.shape)
    )
    return bem.Mixture(np.full(COMPONENTS, 1 / COMPONENTS), bem.Learned(modules)), np.float32(x)


def seconds_to(target, start, x, solver):
    reached = np.flatnonzero(np.asarray(bem.fit(start, x, solver).history.objective) >= target)
    if not len(reached):
        return np.inf, 0
    rounds = int(reached[0]) + 1
    return time_calls(
        lambda: float(bem.fit(start, x, solver, max_rounds=rounds, tol=None).objective),
        lambda: None,
        1,
    ).seconds, rounds


def run(rng, options):
    print_header(
        f"{COMPONENTS} gradient components, {HARD_PAIRS} pairs of which overlap",
        "EM s",
        "EM rounds",
        "BlockEM s",
        "Rounds",
        "Ratio",
    )
    for _ in range(options.seeds):
        start, x = problem(rng)
        target = bem.fit(start, x, bem.EM()).objective - MARGIN
        (em, em_rounds), (block, rounds) = (
            seconds_to(target, start, x, s) for s in (bem.EM(), bem.BlockEM())
        )
        print_row(f"{em:.2f}", em_rounds, f"{block:.2f}", rounds, f"{em / block:.1f}")
