"""The memory that a request may use is the least of the limits on this process."""

from types import SimpleNamespace

import psutil
import pytest

from blockem_jax.numerics import hardware

HOST = 2**60
UNLIMITED_IN_VERSION_1 = 9223372036854771712


@pytest.fixture
def limit_with(tmp_path, monkeypatch):
    """The limit found on a vast host, given the process's groups and their files."""
    monkeypatch.setattr(hardware, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(hardware, "_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=HOST))
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (-1, -1), raising=False)
    device = SimpleNamespace(memory_stats=lambda: None)
    monkeypatch.setattr(hardware.jax, "local_devices", lambda: [device])

    def limit(membership, files):
        if membership is not None:
            (tmp_path / "cgroup").write_text(membership)
        for name, value in files.items():
            path = tmp_path / "groups" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
        hardware.memory_bytes.cache_clear()
        return hardware.memory_bytes()

    yield limit
    hardware.memory_bytes.cache_clear()


CASES = {
    "no control groups": (None, {}, HOST),
    "version 2, a container": ("0::/\n", {"memory.max": 700}, 700),
    "version 2, no limit": ("0::/user\n", {"user/memory.max": "max"}, HOST),
    "version 2, a step of a job": (
        "0::/jobs/17/step\n",
        {
            "jobs/memory.max": 900,
            "jobs/17/memory.max": 500,
            "jobs/17/step/memory.max": "max",
            "jobs/18/memory.max": 100,
        },
        500,
    ),
    "version 1, a job": (
        "5:cpu,cpuacct:/other\n4:memory:/jobs/a:b\n1:name=systemd:/other\n0::/\n",
        {
            "memory/memory.limit_in_bytes": UNLIMITED_IN_VERSION_1,
            "memory/jobs/a:b/memory.limit_in_bytes": 600,
            "memory/other/memory.limit_in_bytes": 100,
        },
        600,
    ),
    "version 1, a container that sees its group as the root": (
        "4:memory:/docker/f00d\n",
        {"memory/memory.limit_in_bytes": 800},
        800,
    ),
    "version 1, no limit": (
        "4:memory:/\n",
        {"memory/memory.limit_in_bytes": UNLIMITED_IN_VERSION_1},
        HOST,
    ),
}


@pytest.mark.parametrize(("membership", "files", "wanted"), CASES.values(), ids=CASES)
def test_the_tightest_control_group_sets_the_limit(limit_with, membership, files, wanted):
    assert limit_with(membership, files) == wanted


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="psutil reads no ulimit here")
@pytest.mark.parametrize("name", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_a_soft_ulimit_sets_the_limit(limit_with, monkeypatch, name):
    limits = {getattr(psutil, name): (400, 450)}
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: limits.get(kind, (-1, -1)))
    assert limit_with("0::/\n", {"memory.max": 700}) == 400


def test_a_request_over_the_limit_is_refused_with_both_sizes(limit_with):
    limit_with("0::/\n", {"memory.max": 2**31})
    hardware.require_memory(2**31, "This", "Do less.")
    with pytest.raises(ValueError, match=r"This needs about 3\.0 GiB.* 2\.0 GiB\. Do less"):
        hardware.require_memory(3 * 2**30, "This", "Do less.")
