"""What converting the user's data to arrays would lose: names, labels and last digits."""

import equinox as eqx
import jax
from jaxtyping import PyTree

from blockem_jax.data.tables import Header, Names, Table
from blockem_jax.numerics.records import Record


class Origin(Record):
    # Rows as the user gave them, or None if converting them could round nothing.
    unrounded: PyTree
    headers: tuple[Header | None, ...] = eqx.field(static=True)  # one for each array of values
    names: Names | None = eqx.field(static=True)  # all the columns, if the data was one table

    def restored(self, values: PyTree) -> PyTree:
        """`values` with their names and labels, for another model to read."""
        leaves, structure = jax.tree.flatten(values)
        pairs = zip(leaves, self.headers, strict=True)
        parts = [leaf if header is None else header.table(leaf) for leaf, header in pairs]
        if self.names is None or None in self.headers:
            return jax.tree.unflatten(structure, parts)
        columns = {column.name: column for part in parts for column in part.columns}
        return Table.of_columns([columns[name] for name in self.names if name in columns])
