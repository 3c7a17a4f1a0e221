"""What only the host loop does."""

import os
import signal
import threading

import jax
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax import Status
from tests import support
from tests.support import assert_close, failing_fit, overlapping

START, X = overlapping()


def test_the_callback_sees_every_round_and_can_stop_the_fit():
    seen = []
    result = failing_fit(START, X, bem.EM(), callback=lambda r: seen.append(r) or r.number == 4)
    assert result.status == Status.INTERRUPTED
    assert [r.number for r in seen] == [1, 2, 3, 4]
    assert_close([r.objective for r in seen], [support.objective(r.model, X) for r in seen], 1e-5)
    assert_close(result.model, seen[-1].model, 0)


def test_ctrl_c_returns_the_last_good_model():
    bem.fit(START, X, bem.EM())  # compiled before the clock starts
    threading.Timer(1.0, os.kill, (os.getpid(), signal.SIGINT)).start()
    result = failing_fit(START, X, bem.EM(), max_rounds=10**9, tol=None, match="INTERRUPTED")
    assert result.status == Status.INTERRUPTED
    assert len(result.history.objective) == result.rounds > 0
    assert_close(result.objective, support.objective(result.model, X), 1e-5)


def test_a_warning_points_to_the_callers_line():
    with pytest.warns(bem.ConvergenceWarning, match="MAX_ROUNDS") as said:
        bem.fit(START, X, bem.EM(), max_rounds=2)
    assert [warning.filename for warning in said] == [__file__]


def test_an_error_in_the_callback_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        bem.fit(START, X, bem.EM(), callback=lambda _: 1 / 0)


def test_the_progress_bar_shows_only_when_wanted(capsys):
    bem.fit(START, X, bem.EM())
    assert capsys.readouterr().err == ""
    bem.fit(START, X, bem.EM(), progress=True)
    assert "round" in capsys.readouterr().err


def test_zero_rounds_score_the_start():
    result = bem.fit(START, X, bem.EM(), max_rounds=0, tol=None)
    assert_close((result.model, result.objective), (START, support.objective(START, X)), 1e-6)
    assert result.history.objective.shape == (0,)


def test_a_result_prints_short_and_passes_through_jit():
    result = bem.fit(START, X, bem.EM())
    assert repr(result).startswith(f"Result(CONVERGED after {result.rounds} rounds, objective -3.")
    assert jax.jit(lambda r: r.status == Status.CONVERGED)(result)


def test_host_options_are_refused_under_a_transform():
    with pytest.raises(TypeError, match="host loop"):
        jax.jit(lambda x: bem.fit(START, x, bem.EM(), callback=print))(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bem.fit(START, X, bem.EM), "instance"),
        (lambda: bem.fit(bem.Gaussian, X), "init"),
        (lambda: bem.fit(START, X, tol=-1), "tol is -1"),
        (lambda: bem.fit(START, X, tol=np.nan), "tol is nan"),
        (lambda: bem.fit(START, X, max_rounds=2.5), "max_rounds must be a whole number"),
        (lambda: bem.fit(START, X, key=0), r"jax.random.key\(0\)"),
        (lambda: bem.EM("best"), "'exact' or 'generalized'"),
        (lambda: bem.BlockEM(0), "budget_fraction is 0"),
        (lambda: bem.Schedule(full_refresh_interval=0), "full_refresh_interval is 0"),
        (lambda: bem.WindowEM(4, 5), "cannot exceed"),
        (lambda: bem.fit(START, X, bem.WindowEM(5000)), "only 3000 rows"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
