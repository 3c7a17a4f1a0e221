"""The models, families and solvers in examples/, which use only public names."""

import ast
import itertools
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import stats
from scipy.optimize import minimize_scalar
from sklearn.mixture import GaussianMixture

import blockem_jax as bem
from examples import gene_frequency, linkage, overrelaxed, seasons, shared_variance
from tests.family_cases import CASES, Gumbel, gumbel_rows
from tests.saved_models import every_part
from tests.support import assert_close, overlapping

COUNTS = np.array([125.0, 18, 20, 34])


def test_genetic_linkage_gives_the_published_iterates_and_estimate():
    iterates = bem.iterates(linkage.Linkage(0.5), [0, 1, 2, 3], sample_weight=COUNTS)
    thetas = [model.theta for model in itertools.islice(iterates, 4)]
    assert_close(thetas, [0.5, 0.608247, 0.624321, 0.626489], 1e-6)
    result = bem.fit(linkage.Linkage(0.5), [0, 1, 2, 3], sample_weight=COUNTS, tol=1e-9)
    assert result.status == bem.Status.CONVERGED
    assert round(float(result.model.theta), 4) == 0.6268


def test_the_gradient_of_a_users_model_matches_its_closed_form():
    def root(a, b, c, d):
        n, slope = a + b + c + d, a - 2 * b - 2 * c - d
        return (slope + (slope**2 + 8 * n * d) ** 0.5) / (2 * n)

    def fitted(counts):
        return bem.fit(
            linkage.Linkage(0.5), [0, 1, 2, 3], sample_weight=counts, tol=1e-9
        ).model.theta

    np.testing.assert_allclose(
        jax.grad(fitted)(COUNTS), jax.grad(lambda counts: root(*counts))(COUNTS), rtol=2e-3
    )


@pytest.mark.parametrize("solver", [bem.EM(), bem.WindowEM(10, 3)], ids=["EM", "WindowEM"])
def test_gene_frequency_is_the_maximum_likelihood_one(solver):
    reads = gene_frequency.simulate(0.2, 20_000)
    by_copies = stats.binom.pmf(reads["allele"], reads["depth"], [[0.01], [0.5], [0.99]])
    best = minimize_scalar(
        lambda f: -np.log(stats.binom.pmf([0, 1, 2], 2, f) @ by_copies).sum(), bounds=(0.01, 0.99)
    )
    result = bem.fit(gene_frequency.GeneFrequency(0.5), reads, solver, tol=1e-7)
    assert result.status == bem.Status.CONVERGED
    np.testing.assert_allclose(result.model.frequency, best.x, atol=5e-4)


@pytest.mark.slow
def test_seasonal_weights_have_the_right_likelihood_and_are_recovered():
    truth, data = seasons.TRUTH, seasons.simulate(8000)
    chances = np.sum(truth.weights * stats.norm.pdf(data["observed"], [0, 3]), axis=2)
    np.testing.assert_allclose(truth.log_prob(data), np.log(chances).sum(axis=1), rtol=1e-5)
    result = bem.fit(seasons.START, data, tol=1e-4)
    assert result.status == bem.Status.CONVERGED
    assert_close(result.model, truth, 0.03)


def test_examples_use_only_public_names():
    files = list(Path(linkage.__file__).parent.glob("*.py"))
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)]
    used = {node.attr for node in nodes if ast.unparse(node.value) == "bem"}
    assert {"Solver", "Family", "EmissionModel"} <= used <= set(bem.__all__)
    assert "blockem_jax." not in text
    assert "from blockem_jax" not in text


@pytest.mark.slow
def test_a_solver_of_your_own_is_quicker_than_em_and_its_result_can_be_saved(tmp_path):
    (start, x), path = overlapping(bem.DiagonalGaussian), tmp_path / "result"
    plain, result = (bem.fit(start, x, s) for s in (bem.EM(), overrelaxed.Overrelaxed()))
    assert result.status == bem.Status.CONVERGED
    assert 5 * result.rounds < 4 * plain.rounds
    assert_close(result.objective, plain.objective, 1e-5)
    assert result.history.receipt.factor.max() > 2
    assert result.history.gain.min() > -1e-5
    bem.save(path, result)
    assert isinstance(bem.load(path).history.receipt, overrelaxed.Stretch)
    assert_close(bem.load(path), result, 0)


@pytest.mark.slow
def test_a_shared_parameter_is_counted_once_and_accelerated():
    start, x = shared_variance.START, shared_variance.simulate(5000)
    plain, result = bem.fit(start, x, bem.EM()), bem.fit(start, x)
    assert result.status == bem.Status.CONVERGED
    assert result.model.n_parameters == 2 + 3 + 1
    assert (result.history.receipt.method == bem.Method.QUASI_NEWTON).any()
    assert 3 * result.rounds < plain.rounds
    fitted = result.model.components
    assert len(set(fitted.variance.tolist())) == 1
    peer = GaussianMixture(
        3, covariance_type="tied", tol=1e-10, max_iter=9999, means_init=[[0], [1], [2]]
    ).fit(np.log(x)[:, None])
    assert_close(result.objective, peer.lower_bound_ - np.log(x).mean(), 2e-5)
    assert_close(
        [fitted.mean, fitted.variance[0]], [peer.means_[:, 0], peer.covariances_[0, 0]], 0.02
    )


def test_a_shared_parameter_is_frozen_checked_and_refused_as_one():
    start, x = shared_variance.START, shared_variance.simulate(5000)
    frozen = start.freeze("variance", components=[1])
    assert frozen.n_parameters == 5
    assert_close(bem.m_step(frozen, bem.e_step(frozen, x)[0], x).components.variance, np.ones(3), 0)
    with pytest.raises(ValueError, match="share parameters"):
        bem.fit(start, x, bem.BlockEM())
    uneven = eqx.tree_at(lambda model: model.components.variance, start, np.float32([1, 1, 2]))
    with pytest.raises(ValueError, match="variance is tied, so component 2"):
        uneven.log_prob(x)


def as_sequences(x, steps):
    observed = jax.tree.map(lambda own: own.reshape(-1, steps, *own.shape[1:]), x)
    return {"observed": observed, "length": np.full(len(jax.tree.leaves(observed)[0]), steps)}


def emissions_and_rows(name):
    if name == "Learned":
        return bem.Learned([Gumbel(1.0, 0.0), Gumbel(4.0, 0.0)]), gumbel_rows()
    if name == "every part":
        model, rng = every_part(), np.random.default_rng(0)
        x = {key: rng.gamma(2, size=(600, 1)) for key in "cdefgh"}
        x |= {key: rng.integers(2, size=(600, 1)) for key in "ijkn"}
        return model.components, x | {
            key: rng.integers(4, size=(600, 2)) for key in ("a, b", "l", "m")
        }
    return CASES[name].model().components, CASES[name].rows()


@pytest.mark.parametrize("name", [*sorted(CASES), "Learned", "every part"])
@pytest.mark.slow
def test_even_weights_step_as_a_mixture_of_its_emissions(name):
    family, x = emissions_and_rows(name)
    model, mixture = seasons.undecided(family, 5), bem.Mixture([0.5, 0.5], family)
    options = {"solver": bem.EM(), "max_rounds": 1, "tol": None}
    stepped, wanted = bem.fit(model, as_sequences(x, 5), **options), bem.fit(mixture, x, **options)
    assert stepped.history.accepted.all()
    assert_close(stepped.model.emissions, wanted.model.components, 2e-4)
    before = [result.objective - result.history.gain[0] for result in (stepped, wanted)]
    assert_close(before[0] / 5, before[1], 2e-4)


def test_bad_emissions_are_named_by_row_step_and_column():
    model, counts = (
        seasons.undecided(bem.Poisson([[1.0, 2.0], [3.0, 4.0]]), 5),
        np.ones((6, 5, 2)),
    )
    counts[4, 3, 1] = 0.5
    with pytest.raises(ValueError, match=r"0\.5 at row 4, step 3, column 1\. Poisson takes whole"):
        bem.fit(model, {"observed": counts, "length": np.full(6, 5)})
    with pytest.raises(ValueError, match="has 1 columns"):
        bem.fit(model, {"observed": counts[..., :1], "length": np.full(6, 5)})
    with pytest.raises(ValueError, match="same leading axes"):
        bem.fit(model, {"observed": np.ones(6), "length": np.full(6, 5)})
    with pytest.raises(TypeError, match="'observed'"):
        bem.fit(model, counts)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["stream", "weights", "Squarem", "WindowEM", "jit", "saved"])
def test_an_emission_model_reaches_one_fit_in_every_way(way, tmp_path):
    start, data = (seasons.START, seasons.simulate(600))
    wanted = bem.fit(start, data)
    if way == "stream":
        halves = [jax.tree.map(lambda own, n=n: own[n::2], data) for n in range(2)]
        model = bem.fit(start, bem.Stream(lambda: iter(halves))).model
    elif way == "weights":
        padded = jax.tree.map(lambda own: np.concatenate([own, own[:9] + 5]), data)
        model = bem.fit(start, padded, sample_weight=np.arange(609) < 600).model
    elif way == "jit":
        model = jax.jit(lambda own: bem.fit(start, own).model)(data)
    elif way == "saved":
        bem.save(tmp_path / "result", wanted)
        model = bem.load(tmp_path / "result").model
    else:
        model = bem.fit(
            start, data, bem.Squarem() if way == "Squarem" else bem.WindowEM(4, 4)
        ).model
    assert_close(model, wanted.model, 0.01)
