"""CSV files as people save them: each gives the clean file's rows, or an error with the cure."""

import io
import re

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import blockem_jax as bem
from blockem_jax.families.product import settled_for, template_for
from tests.support import assert_close

RNG = np.random.default_rng(0)
GROUP = np.arange(40) % 2
CELLS = pd.DataFrame(
    {
        "depth": [f"{depth:.2f}" for depth in RNG.normal(12 + 9 * GROUP)],
        "load": [f"{load:.1f}" for load in RNG.normal(2500 + 3000 * GROUP, 200)],
        "soil": np.where(RNG.random(40) < 0.2 + 0.6 * GROUP, "red clay", "tourbé"),
        "grade": (1 + np.arange(40) % 4).astype(str),
    }
)
COLUMNS = {
    bem.Product: ["depth", "load", "soil", "grade"],
    bem.Gaussian: ["depth", "load"],
    bem.Categorical: ["soil", "grade"],
}
NUMERIC, TEXT = (bem.Product, bem.Gaussian), (bem.Product, bem.Categorical)


@pytest.fixture(params=[pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
def read(request):
    return lambda text, **options: request.param(io.BytesIO(text.encode()), **options)


def saved(family, cells=CELLS, **options):
    return cells[COLUMNS[family]].to_csv(**{"index": False, "lineterminator": "\n"} | options)


def edited(column, text, rows=7):
    cells = CELLS.copy()
    cells.loc[rows, column] = text
    return cells


def template(family, table):
    """What `init` makes of a table before it compiles anything."""
    return template_for(settled_for(family, table), table, 2, {"missing": True})


def rows_of(components, table):
    return [part.values for part in jax.tree.leaves(components.read(table, "x"))]


def assert_refused(family, read, text, in_fitting, in_scoring=None):
    table, clean = read(text), template(family, read(saved(family)))
    with pytest.raises((TypeError, ValueError), match=in_fitting):
        bem.init(family, table, 2, missing=True)
    with pytest.raises((TypeError, ValueError), match=in_scoring or in_fitting):
        rows_of(clean, table)


@pytest.mark.parametrize("family", COLUMNS)
def test_harmless_changes_give_the_same_rows(family, read):
    clean = template(family, read(saved(family)))
    expected = rows_of(clean, read(saved(family)))
    for text in [
        "\ufeff" + saved(family),
        saved(family, lineterminator="\r\n"),
        saved(family, quoting=1),
        saved(family, edited("load", CELLS["load"].astype(float).map("{:e}".format), slice(None))),
    ]:
        assert_close(rows_of(template(family, read(text)), read(text)), expected, 0)
        assert_close(rows_of(clean, read(text)), expected, 0)


@pytest.mark.parametrize("family", COLUMNS)
@pytest.mark.parametrize(("separator", "shown"), [(";", ";"), ("\t", r"\\t"), ("|", r"\|")])
def test_another_separator_is_named(family, read, separator, shown):
    assert_refused(family, read, saved(family, sep=separator), f"with '{shown}' as its separator")


def test_spaces_as_separators_are_named(read):
    with pytest.raises(ValueError, match="with ' ' as its separator"):
        bem.init(bem.Gaussian, read(saved(bem.Gaussian, sep=" ")), 2)


@pytest.mark.parametrize("family", NUMERIC)
def test_fields_that_pandas_moves_to_the_index_are_noticed(family):
    """Polars refuses these files itself. From the first, pandas keeps only the last decimals."""
    clean = pd.read_csv(io.StringIO(saved(family)))
    header, rows = saved(family).split("\n", 1)
    for text, message, cure in [
        (
            saved(family, sep=";").replace(".", ","),
            "';' as its separator and decimal=','",
            {"sep": ";", "decimal": ","},
        ),
        ("Boreholes\n" + saved(family), "'Boreholes'.*'depth'.*title", {"skiprows": 1}),
        (header + "\n" + rows.replace("\n", ",\n"), "index_col=False", {"index_col": False}),
    ]:
        assert_refused(family, lambda own: pd.read_csv(io.StringIO(own)), text, message)
        cured = pd.read_csv(io.StringIO(text), **cure)
        assert_close(
            rows_of(template(family, cured), cured), rows_of(template(family, clean), clean), 0
        )


@pytest.mark.parametrize("family", NUMERIC)
@pytest.mark.parametrize(
    ("cell", "cure"),
    [
        *((cell, "null_values=") for cell in ["?", " ", "-", "missing", "#VALUE!", "<0.5"]),
        *((cell, "thousands=") for cell in ["1,5", "3,750", "3 750", "12%", "4 kg"]),
    ],
)
def test_one_cell_of_text_among_numbers_is_named(family, read, cell, cure):
    text = saved(family, edited("load", cell))
    assert_refused(family, read, text, f"'load'.*'{re.escape(cell)}' at row 7.*{cure}")


@pytest.mark.parametrize("family", NUMERIC)
@pytest.mark.parametrize("form", ["{:,.1f}", "{:.0f} kN", "${:.2f}"])
def test_a_whole_column_of_dressed_numbers_is_named(family, read, form):
    cells = CELLS.assign(load=CELLS["load"].astype(float).map(form.format))
    assert_refused(family, read, saved(family, cells), "'load'.*at row 0.*marks or units")


@pytest.mark.parametrize("family", COLUMNS)
def test_a_row_of_units_is_named(family, read):
    units = pd.DataFrame({"depth": ["m"], "load": "kN", "soil": "", "grade": "points"})
    text = saved(family, pd.concat([units, CELLS]))
    assert_refused(family, read, text, "'(m|points)' at row 0.*title, header or units")


@pytest.mark.parametrize("family", TEXT)
@pytest.mark.parametrize(
    "cell", ["Red Clay", " red clay", "red  clay", "red\u00a0clay", "red clay.", "tourbe\u0301"]
)
def test_labels_that_look_alike_are_named(family, read, cell):
    text = saved(family, edited("soil", cell))
    assert_refused(family, read, text, "'soil'.*row 7.*differ only", "row 7.*'soil'.*Make it")


@pytest.mark.parametrize("family", TEXT)
@pytest.mark.parametrize("cell", ["?", "???", " ", "-", "\u2014", ".", "n.a.", "#DIV/0!"])
def test_a_placeholder_among_labels_is_named(family, read, cell):
    text = saved(family, edited("soil", cell, [7, 9]))
    assert_refused(family, read, text, "'soil'.*row 7.*null_values=", "row 7.*'soil'.*null_values=")


@pytest.mark.parametrize("cell", ["missing", "unknown", "--"])
def test_a_placeholder_in_a_scale_is_named_and_not_the_numbers_that_it_made_text(read, cell):
    for family in TEXT:
        text = saved(family, edited("grade", cell, [7, 9]))
        assert_refused(family, read, text, f"'{cell}' at row 7.*null_values=")


@pytest.mark.parametrize("family", COLUMNS)
def test_extra_columns_are_refused_in_fitting_and_ignored_in_scoring(family, read):
    clean = template(family, read(saved(family)))
    for text, message in [
        (saved(family, index=True), "no name of its own.*row numbers"),
        (saved(family, index=True, index_label="index"), "'index' numbers the rows.*Drop"),
        (saved(family, CELLS.rename("B{}".format), index=True, index_label="hole"), "'B0'.*Drop"),
        (saved(family).replace("\n", ",\n"), "no name of its own.*nothing"),
    ]:
        with pytest.raises(ValueError, match=message):
            bem.init(family, read(text), 2, missing=True)
        assert_close(rows_of(clean, read(text)), rows_of(clean, read(saved(family))), 0)


@pytest.mark.parametrize("family", TEXT)
def test_an_empty_column_is_named(family, read):
    with pytest.raises(ValueError, match="'soil' is empty"):
        bem.init(family, read(saved(family, CELLS.assign(soil=""))), 2, missing=True)


@pytest.mark.parametrize("family", COLUMNS)
def test_a_title_is_named(family, read):
    title = "Boreholes" + "," * (len(COLUMNS[family]) - 1) + "\n"
    assert_refused(family, read, title + saved(family), "title above its header")


@pytest.mark.parametrize("written", ["LOAD", " load", "load "])
def test_a_column_named_almost_as_in_the_fit_is_pointed_out(read, written):
    clean = template(bem.Gaussian, read(saved(bem.Gaussian)))
    with pytest.raises(ValueError, match=f"no column 'load'.*Rename '{written}'"):
        rows_of(clean, read(saved(bem.Gaussian).replace("load", written)))


def test_new_rows_whose_labels_were_read_as_numbers_get_the_cure(read):
    scale = template(bem.Categorical, read(saved(bem.Categorical).replace(",4\n", ",4+\n")))
    with pytest.raises(ValueError, match=r"1 at row 0, column 'grade'.*Read the column as text"):
        rows_of(scale, read(saved(bem.Categorical, CELLS[:3])))


def test_the_cures_that_the_errors_give_for_polars_work():
    clean = pd.read_csv(io.StringIO(saved(bem.Product, edited("depth", ""))))
    text = "Boreholes\n" + saved(bem.Product, edited("depth", "?"), sep=";").replace(".", ",")
    cured = pl.read_csv(
        text.encode(), separator=";", decimal_comma=True, null_values="?", skip_rows=1
    )
    assert_close(*(rows_of(template(bem.Product, own), own) for own in (cured, clean)), 0)
