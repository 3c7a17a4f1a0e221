"""Rows spread over a mesh of devices, where they stay."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import AnyArray
from blockem_jax.data.sources.base import Batch, Blocks, Source, TileOutput, Visit, count_rows
from blockem_jax.data.sources.memory import InMemory
from blockem_jax.numerics.control import is_traced, replace, take
from blockem_jax.numerics.merging import merge_stacked


def automatic(mesh: Mesh) -> Mesh:
    """With automatic axes, the models and statistics need no sharding in their types."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


class Split(NamedTuple):
    mesh: Mesh
    axes: tuple[str, ...]  # those of the mesh along which the rows are divided

    @classmethod
    def over(cls, mesh: object, axes: Any = None) -> "Split":
        if not isinstance(mesh, Mesh):
            raise TypeError(
                f"mesh must be a jax.sharding.Mesh, as jax.make_mesh gives, not {mesh!r}."
            )
        axes = mesh.axis_names if axes is None else axes
        return cls(automatic(mesh), axes if isinstance(axes, tuple) else (axes,))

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


class Sharded(Source):
    split: Split = eqx.field(static=True)
    padding: int = eqx.field(static=True, default=0)  # rows of weight 0 that make them divide

    @classmethod
    def spread(cls, batch: Batch, dtype: np.dtype, split: Split) -> "Sharded":
        """This process's rows, padded with zeros, as its part of arrays over the whole mesh."""
        n_rows = count_rows(batch)
        counts = np.ravel(multihost_utils.process_allgather(np.int32(n_rows)))
        local_shards = split.n_shards // len(counts)
        length = local_shards * -(-int(counts.max()) // local_shards)
        if batch.weights is None and (length > n_rows or len(counts) > 1):
            batch = batch._replace(weights=np.ones(n_rows, dtype))

        def spread(leaf: AnyArray) -> jax.Array:
            if length > n_rows:
                leaf = np.pad(leaf, [(0, length - n_rows)] + [(0, 0)] * (leaf.ndim - 1))
            return jax.make_array_from_process_local_data(split.by_row, np.asarray(leaf))

        padding = length * len(counts) - int(counts.sum())
        return cls(jax.tree.map(spread, batch), dtype, split, padding)

    def fold(self, visit: Visit, beside: PyTree) -> TileOutput:
        def of_shard(own: Batch, aligned: PyTree) -> TileOutput:
            output = visit(own, aligned)
            return output._replace(total=take(output.total, None))

        totals, per_row = self.split.on_each(of_shard, self.held, beside)
        return TileOutput(
            None if totals is None else merge_stacked(self.everywhere(totals)), per_row
        )

    def blocks(self, n_blocks: int, shuffle: bool, whole: bool, key: PRNGKeyArray) -> Blocks:
        length = self.n_rows // self.split.n_shards
        own = jax.eval_shape(lambda held: take(held, slice(length)), self.held)
        return ShardedBlocks(InMemory(own, self.dtype).blocks(n_blocks, shuffle, whole, key))

    def everywhere(self, tree: PyTree) -> PyTree:
        return self.split.everywhere(tree)


class ShardedBlocks(Blocks):
    """Each device cuts its own rows, so that every block has a part on all of them."""

    local: Blocks

    def block(self, source: Any, number: Int[Array, ""]) -> Source:
        def cut(own: Batch) -> Batch:
            return self.local.block(InMemory(own, source.dtype), number).held

        return replace(source, held=source.split.on_each(cut, source.held))
