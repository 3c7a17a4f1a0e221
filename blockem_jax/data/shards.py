"""Rows spread over a mesh of devices, where they stay."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from blockem_jax.numerics.control import is_traced


class Split(NamedTuple):
    mesh: Mesh
    axes: tuple[str, ...]  # those of the mesh along which the rows are divided
    padding: int = 0  # rows of weight 0 that make them divide evenly

    @classmethod
    def over(cls, mesh: Any, axes: Any = None) -> "Split":
        if not isinstance(mesh, Mesh):
            raise TypeError(
                f"mesh must be a jax.sharding.Mesh, as jax.make_mesh gives, not {mesh!r}."
            )
        # With automatic axes, the models and statistics need no sharding in their types.
        automatic = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
        axes = mesh.axis_names if axes is None else axes
        return cls(automatic, axes if isinstance(axes, tuple) else (axes,))

    @classmethod
    def found_in(cls, values: PyTree) -> "Split | None":
        for leaf in jax.tree.leaves(values):
            if is_traced(leaf):
                if any(jax.typeof(leaf).sharding.spec):
                    raise TypeError(
                        "Sharded data must be prepared outside jit: pass bem.prepare(model, x) in."
                    )
            elif isinstance(sharding := getattr(leaf, "sharding", None), NamedSharding):
                axes = (*sharding.spec, None)[0]
                if sharding.mesh.size > 1:
                    return cls.over(sharding.mesh, axes or ())
        return None

    @property
    def n_shards(self) -> int:
        return int(np.prod([self.mesh.shape[axis] for axis in self.axes]))

    @property
    def by_row(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.axes or None))

    def everywhere(self, tree: PyTree) -> PyTree:
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, PartitionSpec()))

    def on_each(self, function: Callable[..., PyTree], *by_row: PyTree) -> PyTree:
        """`function` of each shard's rows, with its results joined along their leading axis."""
        spec = self.by_row.spec
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False
        )(*by_row)

    def distribute(self, tree: PyTree, n_rows: int) -> tuple[PyTree, "Split"]:
        """This process's rows, padded with zeros, as its part of arrays over the whole mesh."""
        counts = np.ravel(multihost_utils.process_allgather(np.int32(n_rows)))
        local_shards = self.n_shards // len(counts)
        length = local_shards * -(-int(counts.max()) // local_shards)

        def spread(leaf: Any) -> jax.Array:
            if length > n_rows:
                leaf = np.pad(leaf, [(0, length - n_rows)] + [(0, 0)] * (leaf.ndim - 1))
            return jax.make_array_from_process_local_data(self.by_row, np.asarray(leaf))

        padding = length * len(counts) - int(counts.sum())
        return jax.tree.map(spread, tree), self._replace(padding=padding)
