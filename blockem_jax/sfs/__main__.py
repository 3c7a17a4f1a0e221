"""`python -m blockem_jax.sfs` is `blockem-sfs`."""

from blockem_jax.sfs.command import main

raise SystemExit(main())
