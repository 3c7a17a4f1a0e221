"""Expectation-maximisation for JAX: full, block-coordinate and windowed.

start = bem.init(bem.Gaussian, x, 8, key=jax.random.key(0))
labels = bem.fit(start, x).model.predict(x)
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
