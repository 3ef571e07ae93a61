"""Kernel times from the profiler, device times from events, and wall times."""

import functools
import itertools
import statistics
import time
from collections import defaultdict

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile


def kernel_times(steps, repeats=10):
    """For each step, its device work by name: (launches, median microseconds) for one call."""
    for step in steps:
        step()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for step in steps:
            for _ in range(repeats):
                torch.cuda._sleep(1)  # marks the start of a call in the trace
                step()
        torch.cuda.synchronize()
    events = [e for e in profiler.events() if e.device_type == DeviceType.CUDA]
    calls = []
    for event in sorted(events, key=lambda event: event.time_range.start):
        if "spin_kernel" in event.name:
            calls.append(defaultdict(list))
        else:
            calls[-1][event.name].append(event.time_range.elapsed_us())
    if len(calls) != len(steps) * repeats:
        raise RuntimeError("the profiler lost events")
    return [_medians(calls[first : first + repeats]) for first in range(0, len(calls), repeats)]


def _medians(calls):
    return {
        name: (len(times), statistics.median(sum(call[name]) for call in calls))
        for name, times in calls[-1].items()
    }


def total(times):
    return sum(microseconds for _, microseconds in times.values())


def extra(times, *baselines):
    """The work in `times` beyond that in `baselines`, told apart by its launch counts."""
    beyond = {}
    for name, (launches, microseconds) in times.items():
        known = [baseline[name] for baseline in baselines if name in baseline]
        if launches > sum(count for count, _ in known):
            beyond[name] = launches, microseconds - sum(time for _, time in known)
    return beyond


def device_time(step, repeats=5, calls=1):
    """Median microseconds of a step, from events around each run of `calls` calls.

    The GPU sleeps until all calls are queued, so that it never waits for the host.
    """
    step()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for doubling in range(8):
        torch.cuda._sleep(300_000 * repeats * calls << doubling)
        events[0].record()
        for event in events[1:]:
            for _ in range(calls):
                step()
            event.record()
        queued_in_time = not events[0].query()
        events[-1].synchronize()
        if queued_in_time:
            runs = itertools.pairwise(events)
            return 1000 * statistics.median(a.elapsed_time(b) for a, b in runs) / calls
    raise RuntimeError("the step waits for the GPU")


def device_times(steps, rounds=3):
    """`device_time` of each step. They take turns, since a hot chip slows down."""
    calls = [max(1, min(10, int(1000 / device_time(step, 1)))) for step in steps]
    times = [
        [device_time(step, 3, n) for step, n in zip(steps, calls, strict=True)]
        for _ in range(rounds)
    ]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def wall_time(step, calls=200, repeats=7):
    """Median microseconds for each of many calls in a row: host time, if the GPU keeps up."""
    step()
    seconds = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(seconds) / calls


@functools.cache
def copy_time(moved_bytes):
    """Microseconds for a device copy that reads and writes this many bytes in all."""
    source = torch.empty(moved_bytes // 16, dtype=torch.int64, device="cuda").random_()
    target = torch.empty_like(source)
    return device_time(lambda: target.copy_(source))


def latencies(steps, repeats=40):
    """Median microseconds from each step's call until the device is idle. The steps take turns."""
    seconds = [[] for _ in steps]
    synchronize = (torch.cuda if torch.cuda.is_available() else torch.cpu).synchronize
    for _ in range(5):
        for times, step in zip(seconds, steps, strict=True):
            step()
            for _ in range(repeats // 5):
                synchronize()
                start = time.perf_counter()
                step()
                synchronize()
                times.append(time.perf_counter() - start)
    return [1e6 * statistics.median(times) for times in seconds]
