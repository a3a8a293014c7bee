"""Times GPU work inside a CUDA graph, as serving runs it. One by one, small kernels look slower."""

import statistics

import torch


def replay_ms(replay, repeats=9):
    """The median time of `replay()`."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    replay()
    events[0].record()
    for event in events[1:]:
        replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def graph_ms(work):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return replay_ms(graph.replay)


def kernel_table(work, rows=14):
    """The kernels that take the most of `work()`, as lines of text."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    return "\n".join(
        f"  {k.device_time_total / 1e3:7.3f} ms {k.count:4d}× {k.key[:70]}" for k in kernels[:rows]
    )
