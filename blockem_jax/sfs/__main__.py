"""`python -m blockem_jax.sfs` is `blockem-sfs`."""

from blockem_jax.sfs.command import as_process

raise SystemExit(as_process())
