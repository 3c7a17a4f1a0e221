"""scikit-learn's own checks of an estimator."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from blockem_jax.sklearn import BayesianGaussianMixture, GaussianMixture


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks([GaussianMixture(), BayesianGaussianMixture()])
def test_estimator_checks(estimator, check):
    check(estimator)
