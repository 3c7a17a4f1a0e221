"""Site frequency spectra from ANGSD's SAF files.

sites = sfs.read_saf("A.saf.idx", "B.saf.idx")
result = bem.fit(sfs.Spectrum.uniform(sites.shape), sites)
"""

from blockem_jax.sfs.formats import read_spectra, read_spectrum, write_spectra
from blockem_jax.sfs.planning import plan
from blockem_jax.sfs.reading import read_saf
from blockem_jax.sfs.resampling import bootstrap
from blockem_jax.sfs.sites import Sites
from blockem_jax.sfs.spectrum import Spectrum
from blockem_jax.sfs.writing import write_saf

__all__ = [
    "Sites",
    "Spectrum",
    "bootstrap",
    "plan",
    "read_saf",
    "read_spectra",
    "read_spectrum",
    "write_saf",
    "write_spectra",
]
