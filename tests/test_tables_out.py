"""Models that print, tables that come back as they went in, and single rows."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import blockem_jax as bem
from blockem_jax import plot
from tests import support
from tests.support import KEY, assert_close

RNG = np.random.default_rng(0)
IS_BIG = np.arange(200) % 2 == 1
PETS = pd.DataFrame(
    {
        "kind": np.where(IS_BIG ^ (RNG.random(200) < 0.1), "dog", "<cat>"),
        "mass": RNG.normal(4 + 20 * IS_BIG),
        "barks": IS_BIG ^ (RNG.random(200) < 0.1),
        "height": RNG.normal(25 + 30 * IS_BIG, 2),
    },
    index=np.arange(200) + 1000,
)
LIBRARIES = {"pandas": pd.DataFrame.copy, "polars": pl.from_pandas, "pyarrow": pa.Table.from_pandas}


def in_library(name, table):
    return LIBRARIES[name](table if name == "pandas" else table.reset_index(drop=True))


def as_pandas(table):
    return table if isinstance(table, pd.DataFrame) else table.to_pandas()


def fitted(table=PETS):
    return bem.fit(bem.init(bem.Product, table, 2, labels=IS_BIG), table)


@pytest.fixture(scope="module")
def result():
    return fitted()


def test_a_model_prints_its_values_by_name(result):
    lines = {line.split("  ")[0]: line.split()[-2:] for line in str(result).splitlines() if line}
    assert str(result).startswith(repr(result))
    assert lines["mean[mass]"] == [f"{own:.4g}" for own in PETS.mass.groupby(IS_BIG).mean()]
    shares = (PETS.kind == "dog").groupby(IS_BIG).mean()
    assert lines["probabilities[kind, dog]"] == [f"{own:.4g}" for own in shares]
    assert "kind, &lt;cat&gt;" in result._repr_html_()


def test_a_large_model_is_shortened_and_a_traced_one_shows_shapes():
    model = support.mixture(bem.Gaussian, np.zeros((100, 200)))
    assert len(str(model).splitlines()) < 35
    assert "92 more" in str(model)
    shown = []
    jax.eval_shape(lambda own: shown.append(repr(own)), model)
    assert "f32[100,200]" in shown[0]


def test_the_summary_has_sizes_and_criteria(result):
    total = float(np.sum(result.model.log_prob(PETS)))
    for summary in (result.summary(), result.model.summary(PETS)):
        assert_close(summary.tables["classes"]["rows"], [100, 100], 1e-4)
        assert_close(summary.tables["fit"]["bic"], [15 * np.log(200) - 2 * total], 1e-5)
        assert all(len(pd.DataFrame(table)) for table in summary.tables.values())
    assert "bic" not in repr(result.model.summary())


def test_a_batch_of_results_can_be_indexed(result):
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 3), result)
    assert batch[-1].status is bem.Status.CONVERGED
    assert [str(own) for own in batch] == [str(result)] * 3
    assert batch[1:].objective.shape == (2,)
    with pytest.raises(TypeError, match="not a batch"):
        result[0]


@pytest.mark.parametrize("library", LIBRARIES)
def test_tables_come_back_as_they_went_in(library, tmp_path):
    table = in_library(library, PETS)
    bem.save(tmp_path / "model", fitted(table).model)
    model = bem.load(tmp_path / "model")
    drawn = model.sample(KEY, 2000)
    assert type(drawn) is type(table)
    drawn = as_pandas(drawn)
    assert list(drawn) == list(PETS)
    assert drawn.barks.dtype == bool
    assert drawn.mass[drawn.kind == "dog"].median() == pytest.approx(24, abs=1)

    holed = PETS.assign(owner="Ann", kind=PETS.kind.astype("category"))
    holed.loc[[1000, 1001], ["kind", "height"]] = np.nan
    given = in_library(library, holed)
    filled = bem.impute(model, given)
    assert type(filled) is type(table)
    filled, given = as_pandas(filled), as_pandas(given)
    assert filled.kind.tolist()[:2] == ["<cat>", "dog"]
    assert_close(filled.height.to_numpy()[:2], np.array([25, 55]), 0.05)
    pd.testing.assert_frame_equal(filled[2:], given[2:], check_categorical=library == "pandas")
    assert given.height.isna().sum() == 2


def test_one_row_and_rows_with_holes_are_scored(result):
    model, wanted = result.model, result.model.posterior(PETS)
    for row in (PETS.iloc[1], PETS.iloc[1].to_dict()):
        assert_close(model.posterior(row), wanted[1], 1e-6)
    assert model.predict({"kind": None, "mass": 25, "barks": False, "height": np.nan}) == 1

    model, x = support.overlapping(n_rows=50)
    assert_close(jax.vmap(model.log_prob)(x), model.log_prob(x), 1e-6)
    assert model.predict(x[3].tolist()).shape == ()
    first = support.mixture(bem.Gaussian, model.components.mean[:, :1], 2.0)
    assert_close(model.log_prob([x[0, 0], np.nan]), support.objective(first, x[:1, :1]), 1e-6)
    with pytest.raises(ValueError, match="missing=True"):
        bem.fit(model, np.where(x > 3, np.nan, x))


def test_profiles_show_probabilities_and_means(result):
    axes = plot.profiles(result.model)
    titles = [label.get_text() for label in axes.get_yticklabels()]
    assert titles[2:] == ["kind: dog", "barks: True"]
    wanted = [1, 1, (PETS.kind == "dog")[IS_BIG].mean(), PETS.barks[IS_BIG].mean()]
    assert_close(axes.lines[1].get_xdata(), np.array(wanted), 1e-4)
    legend = plot.density(result.model, PETS).get_legend()
    assert [text.get_text() for text in legend.texts] == ["0 (50%)", "1 (50%)"]
