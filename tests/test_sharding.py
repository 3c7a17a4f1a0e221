"""Fits over several devices and processes."""

import socket

from tests.support import finish, launch


def test_four_devices():
    assert "passed" in finish(launch("tests.on_devices"))


def test_two_processes_with_unequal_rows():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = [launch("tests.on_devices", rank, port) for rank in range(2)]
    try:
        assert all("passed" in finish(process) for process in processes)
    finally:
        for process in processes:
            process.kill()
