"""Each library's default call in a new process, from its own start to its own stop."""

import importlib.util
import tempfile

import numpy as np

from benchmarks import problems
from benchmarks.first_call import process
from benchmarks.harness import print_header, print_row
from benchmarks.problems import Shape

# Each fits `size` full Gaussians, and names the mean log-likelihood that it reached `score`.
CALLS = {
    "blockem_jax": """
import blockem_jax as bem
score = bem.fit(bem.init(bem.Gaussian, x, size), x).objective
""",
    "sklearn": """
from sklearn.mixture import GaussianMixture
score = GaussianMixture(size).fit(x).score(x)
""",
    "gmmx": """
from gmmx import GaussianMixtureSKLearn
score = GaussianMixtureSKLearn(size).fit(x).score(x)
""",
    "pomegranate": """
from pomegranate.distributions import Normal
from pomegranate.gmm import GeneralMixtureModel
score = GeneralMixtureModel([Normal() for _ in range(size)]).fit(x).log_probability(x).mean()
""",
    "torchgmm": """
import contextlib, logging
from torchgmm.bayes import GaussianMixture
logging.disable(logging.WARNING)
with contextlib.redirect_stdout(None):
    quiet = {"enable_progress_bar": False}
    score = -GaussianMixture(size, covariance_type="full", trainer_params=quiet).fit(x).score(x)
""",
}


def _dithered(rng, x):
    """On whole numbers, the objective would mostly measure each library's floor."""
    return x + rng.random(x.shape, np.float32)


PROBLEMS = {
    "flower.jpg pixels, K=24": lambda rng: (
        _dithered(rng, problems.photo_pixels("flower.jpg")),
        24,
    ),
    "china.jpg 5x5 patches, K=16": lambda rng: (problems.photo_patches(rng, side=5), 16),
    "overlapping, N=3e5 D=5 K=20": lambda rng: (
        problems.blobs(Shape(300_000, 5, 20, True), rng, 1.8).x,
        20,
    ),
    "far apart, N=3e5 D=5 K=20": lambda rng: (
        problems.blobs(Shape(300_000, 5, 20, True), rng, 300.0).x,
        20,
    ),
}


def _cell(name, x, size, options, kept="off"):
    script = f"size = int(given[0]){CALLS[name]}print(float(score))"
    done = process(script, x, size, kept=kept, limit_seconds=2 * options.limit)
    return done if isinstance(done, str) else f"{done.seconds:.1f}; {done.printed[-1]:.4f}"


def run(rng, options):
    rivals = [name for name in CALLS if name in options.peers and importlib.util.find_spec(name)]
    print_header("Seconds; nats a row", "Problem", "blockem_jax, first", "later", *rivals)
    for name, make in PROBLEMS.items():
        x, size = make(rng)
        with tempfile.TemporaryDirectory() as kept:
            ours = [_cell("blockem_jax", data, size, options, kept) for data in (x, x[::-1])]
        print_row(name, *ours, *(_cell(rival, x, size, options) for rival in rivals))
