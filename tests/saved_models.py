"""Models with every built-in part and kind of label, which are also what tests/fixtures holds."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd

import blockem_jax as bem

LABELS = {
    "NumPy integers": np.array([7, 40]),
    "NumPy text": np.array(["né", "007"]),
    "NumPy days": np.array(["2020-02-29", "1969-07-20"], "datetime64[D]"),
    "bins": pd.Series(pd.cut([0.5, 9], [-np.inf, 1.25, np.inf])),
    "bins of dates": pd.Series(pd.interval_range(pd.Timestamp("2020"), periods=2, closed="left")),
    "moments in a zone": pd.Series(pd.date_range("2021-03-28", periods=2, tz="Europe/Paris")),
    "quarters": pd.Series(pd.period_range("2019Q4", periods=2, freq="Q")),
    "pandas durations": pd.Series(pd.to_timedelta(["-1.5s", "3 days"])),
    "datetimes": [datetime.datetime(2001, 2, 3, 4, 5, 6, 7), datetime.datetime(1900, 1, 1)],
    "times": [datetime.time(23, 59), datetime.time(0, 0, 1)],
    "durations": [datetime.timedelta(-1, 5), datetime.timedelta(microseconds=3)],
    "decimals": [Decimal("0.10"), "none"],
    "bytes": [b"\x00\xff", b"a"],
    "identifiers": [uuid.UUID(int=1), uuid.UUID(int=2)],
    "booleans": [True, False],
}


def every_label():
    halves = np.full((1, len(LABELS), 2), 0.5, np.float32)
    return bem.Mixture([1.0], bem.Categorical(halves, list(LABELS.values()), columns=list(LABELS)))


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
