"""A solver of your own: EM steps that grow longer for as long as the objective keeps rising."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import blockem_jax as bem


@bem.saveable
class Stretch(NamedTuple):
    factor: jax.Array  # the length of a round's step, in EM steps


class Overrelaxed(bem.Solver):
    growth: float = 1.5

    def configure(self, model, rows):
        return self, bem.Rules(rejections=1)  # a refused leap is followed by a plain step

    def start(self, model, rows, key):
        return bem.State.at(model, rows, memory=jnp.ones((), rows.dtype))

    def propose(self, state, rows):
        factor, target = state.memory, state.model.m_step(state.statistics, rows)
        extra = jax.tree.map(lambda new, old: (factor - 1) * (new - old), target, state.model)
        candidate, leapt = bem.leap(target, extra, factor > 1, rows)
        factor = jnp.where(leapt, factor, 1)
        report = bem.Report.of(target, state, rows).for_leap(leapt, target)
        proposed = bem.State.at(candidate, rows, memory=self.growth * factor)
        return proposed, report._replace(receipt=Stretch(factor))

    def recover(self, state, refused):
        return jnp.ones_like(state.memory)


if __name__ == "__main__":
    truth = bem.Mixture([0.3, 0.7], bem.Poisson([[2.0], [4.0]]))
    x = truth.sample(jax.random.key(0), 5000)
    for solver in (bem.EM(), Overrelaxed()):
        print(bem.fit(bem.init(bem.Poisson, x, 2), x, solver))
