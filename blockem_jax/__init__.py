"""Expectation-maximisation for JAX: full, block-coordinate and windowed.

start = bem.init(bem.Gaussian, x, 8, key=jax.random.key(0))
labels = bem.fit(start, x).model.predict(x)
"""

from blockem_jax.analysis.bootstrap import Bootstrap, bootstrap
from blockem_jax.analysis.conditioning import condition, impute
from blockem_jax.analysis.sweeps import Sweep, sweep
from blockem_jax.data.preparation.preparing import prepare
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import Chunk, Stream
from blockem_jax.data.tiles import fold
from blockem_jax.families.base import Evidence, Family
from blockem_jax.families.discrete.binary import Bernoulli, Binomial
from blockem_jax.families.discrete.categorical import Categorical
from blockem_jax.families.discrete.multinomial import Multinomial
from blockem_jax.families.gamma import Gamma
from blockem_jax.families.gaussian.diagonal import DiagonalGaussian, SphericalGaussian
from blockem_jax.families.gaussian.full import Gaussian
from blockem_jax.families.laplace import Laplace
from blockem_jax.families.learned import Learned
from blockem_jax.families.priors import (
    Beta,
    Dirichlet,
    GammaPrior,
    NormalInverseGamma,
    NormalInverseWishart,
)
from blockem_jax.families.product import Product
from blockem_jax.families.rates import Exponential, Poisson
from blockem_jax.families.regression import LinearRegression
from blockem_jax.families.student import StudentT
from blockem_jax.fitting.fit import fit, iterates
from blockem_jax.fitting.host import Round
from blockem_jax.fitting.ranking import best
from blockem_jax.fitting.restarts import fit_restarts
from blockem_jax.fitting.result import History, Result
from blockem_jax.fitting.starts import init
from blockem_jax.fitting.steps import e_step, m_step
from blockem_jax.fitting.stopping import Change
from blockem_jax.io.checkpoints import Checkpoint
from blockem_jax.io.files import load, save
from blockem_jax.models.base import LatentModel
from blockem_jax.models.emissions import EmissionModel
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.numerics.merging import Statistics
from blockem_jax.solvers.auto import Auto, Method
from blockem_jax.solvers.averaging import Population, window_average
from blockem_jax.solvers.base import Ending, Proof, Report, Rules, Solver, State
from blockem_jax.solvers.block.options import Freeze, Safeguards, Schedule
from blockem_jax.solvers.block.policies import Bandit, DesignModel
from blockem_jax.solvers.block.solver import BlockEM
from blockem_jax.solvers.em import EM
from blockem_jax.solvers.extrapolation import leap
from blockem_jax.solvers.online import OnlineEM
from blockem_jax.solvers.squarem import Squarem
from blockem_jax.solvers.status import ConvergenceWarning, Status, Verdict
from blockem_jax.solvers.window import WindowEM

__all__ = [
    "EM",
    "Auto",
    "Bandit",
    "Bernoulli",
    "Beta",
    "Binomial",
    "BlockEM",
    "Bootstrap",
    "Categorical",
    "Change",
    "Checkpoint",
    "Chunk",
    "ConvergenceWarning",
    "DesignModel",
    "DiagonalGaussian",
    "Dirichlet",
    "EmissionModel",
    "Ending",
    "Evidence",
    "Exponential",
    "Family",
    "Freeze",
    "Gamma",
    "GammaPrior",
    "Gaussian",
    "History",
    "Laplace",
    "LatentModel",
    "Learned",
    "LinearRegression",
    "Method",
    "Mixture",
    "Multinomial",
    "NormalInverseGamma",
    "NormalInverseWishart",
    "OnlineEM",
    "Poisson",
    "Population",
    "Product",
    "Proof",
    "Report",
    "Result",
    "Round",
    "Rows",
    "Rules",
    "Safeguards",
    "Schedule",
    "Solver",
    "SphericalGaussian",
    "Squarem",
    "State",
    "Statistics",
    "Status",
    "Stream",
    "StudentT",
    "Sweep",
    "Verdict",
    "WindowEM",
    "best",
    "bootstrap",
    "condition",
    "e_step",
    "fit",
    "fit_restarts",
    "fold",
    "impute",
    "init",
    "iterates",
    "leap",
    "load",
    "m_step",
    "prepare",
    "save",
    "saveable",
    "sweep",
    "window_average",
]
