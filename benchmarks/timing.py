"""Kernel times from PyTorch's profiler."""

import statistics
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
