"""Fits over several devices and processes."""

import socket

import pytest

from tests.support import finish, launch


@pytest.mark.slow
def test_four_devices():
    assert "passed" in finish(launch("tests.on_devices", "four_devices"))


@pytest.mark.slow
@pytest.mark.parametrize("check", ["short_lists", "neighbourhoods"])
def test_short_lists_on_four_devices(check):
    assert "passed" in finish(launch("tests.on_devices", check))


@pytest.mark.slow
def test_sequences_on_four_devices():
    assert "passed" in finish(launch("tests.on_devices", "sequences"))


@pytest.mark.slow
def test_calls_under_a_mesh():
    assert "passed" in finish(launch("tests.on_devices", "under_a_mesh"))


@pytest.mark.slow
def test_two_processes_with_unequal_rows():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = [launch("tests.on_devices", "two_processes", rank, port) for rank in range(2)]
    try:
        assert all("passed" in finish(process) for process in processes)
    finally:
        for process in processes:
            process.kill()
