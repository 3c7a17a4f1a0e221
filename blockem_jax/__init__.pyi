# The public names. `__init__.py` reads this file, and imports each when it is first used.

from .analysis.bootstrap import Bootstrap, bootstrap
from .analysis.conditioning import condition
from .analysis.imputing import impute
from .analysis.ratio_test import RatioTest, likelihood_ratio_test
from .analysis.sweeps import Sweep, sweep
from .data.preparation.preparing import prepare
from .data.registry import saveable
from .data.rows import Rows
from .data.sequences import Sequences
from .data.streams import Chunk, Stream
from .data.tiles import fold
from .families.base import Evidence, Family
from .families.discrete.binary import Bernoulli, Binomial
from .families.discrete.categorical import Categorical
from .families.discrete.multinomial import Multinomial
from .families.gamma import Gamma
from .families.gaussian.diagonal import DiagonalGaussian, SphericalGaussian
from .families.gaussian.full import Gaussian
from .families.gaussian.low_rank import LowRankGaussian
from .families.gaussian.structured import StructuredGaussian
from .families.laplace import Laplace
from .families.learned import Learned
from .families.membership import Membership
from .families.negative_binomial import NegativeBinomial
from .families.priors import (
    Beta,
    Dirichlet,
    GammaPrior,
    NormalInverseGamma,
    NormalInverseWishart,
)
from .families.product import Product
from .families.rates import Exponential, Poisson
from .families.regression import LinearRegression
from .families.student import StudentT
from .families.von_mises import VonMisesFisher
from .fitting.fit import fit, iterates
from .fitting.host import Round
from .fitting.initialising import init
from .fitting.ranking import best
from .fitting.restarts import fit_restarts
from .fitting.result import History, Result
from .fitting.steps import e_step, m_step
from .fitting.stopping import Change
from .io.checkpoints import Checkpoint
from .io.files import load, save
from .models.base import LatentModel
from .models.emissions import EmissionModel
from .models.markov.model import HiddenMarkov
from .models.mixture.model import Mixture
from .models.summary import Summary
from .models.variational import VariationalMixture
from .numerics.merging import Statistics
from .solvers.auto import Auto
from .solvers.averaging import Population, window_average
from .solvers.base import Ending, Proof, Report, Rules, Solver, State
from .solvers.block.options import Freeze, Safeguards, Schedule
from .solvers.block.policies import Bandit, DesignModel
from .solvers.block.solver import BlockEM
from .solvers.em import EM
from .solvers.extrapolation import leap
from .solvers.hurrying import Method
from .solvers.online import OnlineEM
from .solvers.squarem import Squarem
from .solvers.status import ConvergenceWarning, Status, Verdict
from .solvers.window import WindowEM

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
    "HiddenMarkov",
    "History",
    "Laplace",
    "LatentModel",
    "Learned",
    "LinearRegression",
    "LowRankGaussian",
    "Membership",
    "Method",
    "Mixture",
    "Multinomial",
    "NegativeBinomial",
    "NormalInverseGamma",
    "NormalInverseWishart",
    "OnlineEM",
    "Poisson",
    "Population",
    "Product",
    "Proof",
    "RatioTest",
    "Report",
    "Result",
    "Round",
    "Rows",
    "Rules",
    "Safeguards",
    "Schedule",
    "Sequences",
    "Solver",
    "SphericalGaussian",
    "Squarem",
    "State",
    "Statistics",
    "Status",
    "Stream",
    "StructuredGaussian",
    "StudentT",
    "Summary",
    "Sweep",
    "VariationalMixture",
    "Verdict",
    "VonMisesFisher",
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
    "likelihood_ratio_test",
    "load",
    "m_step",
    "prepare",
    "save",
    "saveable",
    "sweep",
    "window_average",
]
