"""A model with every built-in part, which is also what tests/fixtures holds."""

import numpy as np

import blockem_jax as bem


def every_part():
    two, spread = np.float32([[1], [2]]), np.float32([[0.5], [0.25]])
    normal = bem.NormalInverseGamma(0.0, 1.0, 2.0, 1.0)
    inner = bem.Mixture(np.tile(spread.T * 4 / 3, (2, 1)), bem.Poisson([two, two + 1]))
    parts = {
        ("a", "b"): bem.Gaussian(
            np.c_[two, two],
            np.eye(2),
            0.01,
            tied=True,
            prior=bem.NormalInverseWishart(0.0, 1.0, 3.0, 1.0),
        ),
        "c": bem.DiagonalGaussian(two, spread, prior=normal, missing=True, columns=["c"]),
        "d": bem.SphericalGaussian(two, spread[:, 0]),
        "e": bem.StudentT(two, spread[..., None], 4.0),
        "f": bem.Laplace(two, spread),
        "g": bem.Gamma(two, spread),
        "h": bem.Exponential(two, prior=bem.GammaPrior(2.0, 1.0)),
        "i": bem.Bernoulli(spread, prior=bem.Beta(2.0, 2.0)),
        "j": bem.Binomial(spread, 3),
        "k": bem.Categorical(np.c_[spread, 1 - spread][:, None], [["007", "née"]]),
        "l": bem.Multinomial(np.c_[spread, 1 - spread], 2),
        "m": bem.LinearRegression(two, 0.0, 1.0),
        "n": bem.Mixture([0.5, 0.5], inner).components,
    }
    model = bem.Mixture([0.25, 0.75], bem.Product(parts), prior=bem.Dirichlet(2.0))
    return model.freeze("weights", "df")
