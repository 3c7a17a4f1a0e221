"""Large fits score narrow components in float64, and are as right as on the centred kernel."""

import jax
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax.families.doubled import Doubled
from blockem_jax.models.mixture import passes
from tests import support
from tests.support import assert_close, clusters, mixture

pytestmark = support.cpu_only

CENTRES = [[-3000.0, 0.0], [-2998.0, 1.0], [3000.0, 900.0]]


@pytest.fixture(autouse=True)
def traced(monkeypatch):
    """The types of the features that doubled kernels have scored."""
    seen, scores = [], Doubled.scores
    monkeypatch.setattr(passes, "_LEAST_DOUBLED_WORK", 0)
    monkeypatch.setattr(Doubled, "scores", lambda own, f: seen.append(f.dtype) or scores(own, f))
    jax.clear_caches()
    yield seen
    jax.clear_caches()


@pytest.mark.parametrize("family", [bem.DiagonalGaussian, support.slow(bem.Gaussian)])
def test_a_round_matches_numpy(family, traced):
    x, _ = clusters(CENTRES, 6000)
    start = mixture(family, [*CENTRES, [0.0, 0.0]], weights=[0.3, 0.3, 0.4, 0.0])
    result = bem.fit(start, x, bem.EM(), max_rounds=1, tol=None)
    assert set(traced) == {np.dtype("float64")}
    assert {leaf.dtype for leaf in jax.tree.leaves(result.model)} == {np.dtype("float32")}
    wanted = support.maximiser(support.posterior(start, x)[:, :3], x, family)
    assert_close([own[:3] for own in support.parameters(result.model)], wanted, 1e-5)
    assert_close(result.objective, support.objective(result.model, x), 1e-6)


@pytest.mark.slow
def test_a_point_mass_and_a_transform_get_the_centred_kernel(traced):
    x, _ = clusters(CENTRES, 6000)
    x[-2000:] = CENTRES[-1]
    start = mixture(bem.DiagonalGaussian, CENTRES)

    def fit(x):
        return bem.fit(start, x, bem.EM(), max_rounds=6, tol=None)

    batched = jax.vmap(fit)(x[None])
    assert not traced
    direct = fit(x)
    assert direct.history.accepted.all()
    assert_close(direct.objective, batched.objective[0], 1e-5)
