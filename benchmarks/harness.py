"""Timing calls, each in a process of its own."""

import multiprocessing
import os
import re
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple


class Timing(NamedTuple):
    seconds: float  # the median call
    warm_up_seconds: float  # the first call, which includes any compilation
    peak_mib: float  # beyond what the process had used before the first call
    value: Any


def peak_mib():
    # On Linux getrusage would include the peak of the process that started this one.
    if (status := Path("/proc/self/status")).exists():
        return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) / 2**10
    units = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units


def clock(call):
    """`call` must return host values, so that the device has finished when it does."""
    began = time.perf_counter()
    value = call()
    return time.perf_counter() - began, value


def time_calls(call, warm_up=None, budget_seconds=2.0, most=7):
    before = peak_mib()
    first, _ = clock(warm_up or call)
    times = []
    while not times or (len(times) < most and sum(times) < budget_seconds):
        seconds, value = clock(call)
        times.append(seconds)
    return Timing(statistics.median(times), first, peak_mib() - before, value)


def isolated(function, *arguments, limit_seconds):
    """`function(*arguments)` in a fresh process, or a string that says why there is no answer."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            answer = pool.apply_async(function, arguments).get(limit_seconds)
        except multiprocessing.TimeoutError:
            return "timed out"
        except Exception as error:
            print(f"{function.__name__}: {error!r}"[:300], file=sys.stderr)
            return "failed"
        pool.close()  # a worker that is killed instead leaks its locks
        pool.join()
        return answer


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title, *names):
    print(f"\n## {title}\n")
    print_row(*names)
    print_row(*["---"] * len(names))
