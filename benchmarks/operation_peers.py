"""What the peers, or plain NumPy where there is none, do in place of each operation.

A rival takes the setting of an operation and returns a call to time, or None if it has none.
"""

import importlib.util

import numpy as np

from benchmarks import families, peers
from benchmarks.harness import clock, isolated, time_calls
from benchmarks.problems import Problem

ROUNDS, REPEATS = 10, 8
# A call this long is timed only once.
_LONG_SECONDS = 3
GAUSSIAN_ROUNDS = ("EM", "EM, far apart", "EM, diagonal", "EM, diagonal, far apart")
# Peers have only one solver and no streams, so these are set beside its rounds.
LIKE_EM = ("Auto", "Squarem", "BlockEM", "WindowEM", "stream")
SCORING = ("log_prob", "posterior", "predict", "sample")


def sklearn(s):
    from sklearn.mixture import GaussianMixture

    if s.name in SCORING:
        model = peers.sklearn_model(s.start, max_iter=1).fit(s.x)
        calls = (
            model.score_samples,
            model.predict_proba,
            model.predict,
            lambda x: model.sample(len(x)),
        )
        return lambda: calls[SCORING.index(s.name)](s.x)
    rng = np.random.default_rng(0)
    return {
        "init": lambda: GaussianMixture(s.size, max_iter=0).fit(s.x),
        "restarts": lambda: GaussianMixture(s.size, n_init=REPEATS, max_iter=ROUNDS, tol=0).fit(
            s.x
        ),
        "bootstrap": lambda: [
            peers.sklearn_model(s.start, max_iter=ROUNDS, tol=0).fit(rng.choice(s.x, len(s.x)))
            for _ in range(REPEATS)
        ],
        "sweep": lambda: [GaussianMixture(n + 1).fit(s.x).bic(s.x) for n in range(s.size)],
        "drop-in": lambda: GaussianMixture(s.size, random_state=0).fit(s.x),
    }.get(s.name)


def gmmx(s):
    import jax

    if s.name not in SCORING:
        return None
    model, key = peers.gmmx_model(s.start), jax.random.key(0)
    calls = (
        model.score_samples,
        model.predict_proba,
        model.predict,
        lambda x: model.sample(key, len(x)),
    )
    return lambda: jax.block_until_ready(calls[SCORING.index(s.name)](s.x))


def pomegranate(s):
    if s.name not in SCORING:
        return None
    model, (x,) = peers.pomegranate_model(s.start), peers.torch_data(s.x)
    calls = (
        model.log_probability,
        model.predict_proba,
        model.predict,
        lambda x: model.sample(len(x)),
    )
    return lambda: calls[SCORING.index(s.name)](x)


def numpy(s):
    from benchmarks.spectra import numpy_round

    def rounds():
        cells = np.ones([table.shape[1] for table in s.x], s.x[0].dtype)
        for _ in range(ROUNDS):
            cells, _ = numpy_round(cells, s.x)

    return rounds if s.name == "spectrum" else None


def _call(peer, s):
    if s.name in families.RIVALS:
        own = [adapter for adapter in families.RIVALS[s.name] if adapter.__name__ == peer]
        run = own and own[0](s.name, s.x, s.start)
    elif s.name in GAUSSIAN_ROUNDS:
        run = peer in peers.PEERS and peers.PEERS[peer](Problem(s.x, s.start))
    else:
        rival = {f.__name__: f for f in (sklearn, gmmx, pomegranate, numpy)}.get(peer)
        return rival and rival(s)
    return run and (lambda: run(ROUNDS))


def time_peer(peer, names, setting, shape, seed, dtype):
    """Seconds for each operation that the peer has, and does not fail at."""
    if peer == "gmmx":
        importlib.import_module("jax").config.update("jax_enable_x64", dtype == np.float64)
    seconds = {}
    for name in names:
        try:
            if call := _call(peer, setting(name, shape, seed, dtype)):
                seconds[name], _ = clock(call)
                if seconds[name] < _LONG_SECONDS or peer == "gmmx":  # which first compiles
                    seconds[name] = time_calls(call, lambda: None, 0.4, most=51).seconds
        except (ValueError, RuntimeError) as error:
            print(f"{peer} failed at {name}: {error}"[:200])
    return seconds


def fastest(names, arguments, options):
    """For each operation that a peer has: the least seconds, and whose they are."""
    wanted = list(dict.fromkeys("EM" if name in LIKE_EM else name for name in names))
    found = {}
    jobs = [(peer, wanted, 10 * options.limit) for peer in options.peers if peer != "mixle"]
    if "mixle" in options.peers:  # it takes many minutes over some families
        own = [name for name in wanted if families.mixle in families.RIVALS.get(name, ())]
        jobs += [("mixle", [name], options.limit) for name in own]
    for peer, own_names, limit in jobs:
        if not importlib.util.find_spec(peer):
            continue
        seconds = isolated(time_peer, peer, own_names, *arguments, limit_seconds=limit)
        if isinstance(seconds, str):
            print(f"{peer} {seconds} on {', '.join(own_names)}")
            continue
        for name, taken in seconds.items():
            found[name] = min(found.get(name, (taken, peer)), (taken, peer))
    return found | {name: found["EM"] for name in LIKE_EM if "EM" in found}
