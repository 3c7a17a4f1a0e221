"""pandas, Polars and Arrow tables."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import blockem_jax as bem
from tests.support import KEY, assert_close

RNG = np.random.default_rng(0)
GROUP = np.arange(200) % 2
COLUMNS = {
    "height": RNG.normal(6 * GROUP).tolist(),
    "age": [None, *RNG.poisson(30 + 9 * GROUP[1:]).tolist()],
    "code": ["007", None, *np.where(RNG.random(198) < 0.2 + 0.6 * GROUP[2:], "007", "NA").tolist()],
    "member": [True, False, None, *(RNG.random(197) < 0.5).tolist()],
}
TABLES = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "category": lambda columns: pd.DataFrame(columns).astype({"code": "category"}),
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "arrow": pa.table,
    "batch": pa.record_batch,
}


def fitted(table):
    return bem.fit(bem.init(bem.Product, table, 2, key=KEY, missing=True), table, bem.EM()).model


@pytest.fixture(scope="module")
def model():
    return fitted(pl.DataFrame(COLUMNS))


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_every_kind_of_table_gives_one_fit_and_columns_go_by_name(model, make):
    own = fitted(make(COLUMNS))
    assert own.components["code"].categories == (("007", "NA"),)
    assert own.components["member"].categories == ((False, True),)
    assert_close(own, model, 1e-5)
    reordered = {"spare": ["x"] * 200} | dict(reversed(COLUMNS.items()))
    assert_close(model.log_prob(make(reordered)), model.log_prob(pl.DataFrame(COLUMNS)), 1e-6)
    assert abs(np.mean(own.predict(make(COLUMNS)) == GROUP) - 0.5) > 0.48


def test_a_plain_family_remembers_its_columns_and_takes_a_series():
    table = pd.DataFrame({"a": RNG.normal(size=50), "b": RNG.normal(9, 1, 50)})
    model = bem.init(bem.DiagonalGaussian, table, 1)
    assert_close(model.log_prob(table[["b", "a"]]), model.log_prob(table.to_numpy()), 0)
    one = bem.Mixture([1.0], bem.DiagonalGaussian([[0.0]], [[1.0]]))
    assert_close(one.log_prob(table["a"]), one.log_prob(table["a"].to_numpy()), 0)


def test_errors_name_the_column(model):
    table = pd.DataFrame(COLUMNS)
    for call, message in [
        (lambda: bem.init(bem.Gaussian, table, 2), "Column 'code' of x holds"),
        (lambda: bem.init(bem.Product, table, 2), "row 1, column 'code'.*missing=True"),
        (
            lambda: bem.init({"height": bem.Poisson}, table, 2),
            "row 0, column 'height'.*whole numbers",
        ),
        (lambda: model.predict(table.drop(columns="age")), "no column 'age'"),
        (lambda: model.predict(table.assign(code="7")), "'7' at row 0, column 'code'"),
        (lambda: bem.init(bem.Product, table.assign(at=pd.Timestamp(0)), 2), "'at' holds times"),
        (
            lambda: bem.init(bem.Gaussian, table[["height"]] + 1.7e9, 2),
            "'height'.*Subtract an offset",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
