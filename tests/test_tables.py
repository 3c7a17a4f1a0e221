"""pandas, Polars and Arrow tables."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import blockem_jax as bem
from blockem_jax.families.product import settled_for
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


def guessed(table):
    """The family of each part that `init` would give a table."""
    return settled_for(bem.Product, table).options["parts"]


@pytest.mark.parametrize("convert", [float, np.float32, lambda height: Decimal(str(height))])
def test_numbers_in_an_object_column_are_numbers(model, convert):
    ages = [pd.NA if age is None else convert(age) for age in COLUMNS["age"]]
    table = pd.DataFrame(COLUMNS | {"height": map(convert, COLUMNS["height"]), "age": ages})
    table = table.astype(object)
    assert guessed(table)["height", "age"] is bem.Gaussian
    assert_close(model.log_prob(table), model.log_prob(pl.DataFrame(COLUMNS)), 1e-6)
    table.loc[5, "height"] = "tall"
    with pytest.raises(ValueError, match=r"'height' holds numbers as text.*'tall' at row 5"):
        guessed(table)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_decimal_column_is_numeric(make):
    table = make({"price": [Decimal("1.25"), None, Decimal("30.10")]})
    assert guessed(table) == {("price",): bem.Gaussian}
    read = bem.Gaussian([[0.0]], [[[1.0]]]).read(table, "x")
    np.testing.assert_allclose(read.values[:, 0], [1.25, np.nan, 30.1])


DAYS = [
    datetime.datetime(2021, 3, 1) + datetime.timedelta(n // 5, 60 * (n // 5)) for n in range(200)
]
FORMS = ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%B %d, %Y", "%Y-%m-%dT%H:%M", "%H:%M"]
NO_CATEGORIES = [
    ([f"P-{n}" for n in range(200)], "'P-0' at row 0.*identifier"),
    ([f"{n:05}" for n in range(200)], "'00000' at row 0.*identifier"),
    ([f"user{n % 150}" for n in range(200)], "'user0' at row 0.*identifier"),
    ([str(n % 50) for n in range(200)], "numbers as text.*Convert the column"),
    *(([day.strftime(form) for day in DAYS], "dates or times.*row 0") for form in FORMS),
]


@pytest.mark.parametrize(("cells", "message"), NO_CATEGORIES)
def test_ids_and_dates_are_categories_only_if_declared(cells, message):
    table = pd.DataFrame({"height": COLUMNS["height"], "odd": cells})
    with pytest.raises(ValueError, match=f"'odd'.*{message}.*categorical type"):
        guessed(table)
    assert guessed(table.astype({"odd": "category"}))["odd"] is bem.Categorical


ORDINARY = {
    "children": ["0", "1", "2", "3+"],
    "seats": ["2", "4", "more"],
    "agreement": ["1", "2", "3", "4", "5", "don't know"],
    "chromosome": [*map(str, range(1, 23)), "X", "Y"],
    "postcode": ["01067", "04109", "20095", "80331"],
    "band": ["0-9", "10-19", "20-29", "30+"],
    "term": ["36 months", "60 months"],
    "strand": ["+", "-"],
    "mark": ["A+", "A", "A-", "B"],
    "stars": ["*", "**", "***"],
    "garage": ["None", "unknown", "missing", "attached"],
    "wave": ["2020-01-15", "2021-01-15"],
    "home town": [f"Saint {first}{second}" for first in "ABCDEFGH" for second in "aeiou"],
    "town, state": ["Austin, TX", "Reno, NV"],
}


@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_ordinary_labels_are_taken_as_they_are(make, name):
    table = make({name: ORDINARY[name] * 5})
    assert guessed(table) == {name: bem.Categorical}
    assert bem.Categorical.template(table, 2).categories == (tuple(sorted(ORDINARY[name])),)


def test_ordinary_indexes_and_counts_are_no_sign_of_a_misread_file(model):
    table = pd.DataFrame(COLUMNS)
    for own in [
        table.sample(200, replace=True, random_state=0),
        table.rename("plot {}".format),
        table.set_axis(np.linspace(0, 1, 200)),
        table.set_axis(pd.MultiIndex.from_product([["a", "b"], range(100)])),
    ]:
        assert guessed(own) == guessed(table)
        assert guessed(own[["code"]]) == {"code": bem.Categorical}
    to_impute = table.rename("plot {}".format).drop(columns="age").assign(age=np.nan)
    assert np.isfinite(model.log_prob(to_impute)).all()
    counts = pd.DataFrame({"day": range(50), "index": RNG.permutation(50)})
    assert guessed(counts) == {("day", "index"): bem.Gaussian}


SIZES, LEVELS = ["s", "m", "s", None], ["s", "m", "l", "?"]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(pd.Categorical(SIZES, LEVELS)),
        pd.Series(pd.Categorical(SIZES, LEVELS, ordered=True)),
        pl.Series(SIZES, dtype=pl.Enum(LEVELS)),
        pa.table({"size": pa.DictionaryArray.from_arrays([0, 1, 0, None], LEVELS)}),
    ],
    ids=["pandas", "ordered", "polars", "arrow"],
)
def test_declared_levels_are_kept_though_no_row_has_them(column):
    components = bem.Categorical.template(column, 1)
    assert components.categories == (("?", "l", "m", "s"),)
    np.testing.assert_array_equal(components.read(column, "x").values[:, 0], [3, 2, 3, np.nan])


@pytest.mark.slow
def test_a_prior_gives_an_unseen_level_its_share():
    table = pd.DataFrame({"size": pd.Categorical([3, 1, 3, 3], [1, 2, 3])})
    start = bem.init(bem.Categorical, table, 1, prior=bem.Dirichlet(2))
    own = bem.fit(start, table, bem.EM()).model
    held_out = pd.DataFrame({"size": [1, 2, 3, 3]})
    assert_close(np.exp(own.log_prob(held_out)), np.array([2, 1, 4, 4]) / 7, 1e-5)


def test_multiindex_columns_go_by_their_whole_names():
    names = [("body", "height"), ("body", "age"), ("file", "code"), ("file", "member")]
    table = pd.DataFrame(COLUMNS).set_axis(pd.MultiIndex.from_tuples(names), axis=1)
    components = bem.Product.template(table, 1, guessed(table))
    assert components["file", "code"].categories == (("007", "NA"),)
    assert components["body", "age"].columns == tuple(names[:2])
    numbers, codes, _ = components.read(table[names[::-1]], "x").values()
    np.testing.assert_array_equal(numbers.values, table["body"])
    np.testing.assert_array_equal(codes.values[:2, 0], [0, np.nan])
    one = bem.Product.template(table, 1, {names[0]: bem.Laplace})
    assert one[names[0]].columns == (names[0],)
