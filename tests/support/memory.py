"""Measuring memory on any device."""

import itertools
import sys

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(work, device):
    """Return the most tensor memory that some work holds on a device, beyond what there was before."""
    if device == "sim":
        memory = sys.modules["tests.support.simulated_device"].MEMORY
        before = memory.peak = memory.used
        work()
        return memory.peak - before
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), default=0)
