"""Time calls, and compare kdnn with the fastest of its peers."""

import gc
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from benchmarks.report import format_duration

type Call = Callable[[], Any]
# Takes kdnn's result, a peer's result and the peer's name.
type Check = Callable[[Any, Any, str], None]

# Many short rounds, since the speed of a virtual machine changes within a second.
_SECONDS_PER_ROUND, _MIN_ROUND_COUNT, _MIN_SECONDS_PER_CALL = 0.002, 3, 0.12
_MAX_CONTENDER_COUNT = 3


def time_call(call: Call) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = call()
    return time.perf_counter() - start_time, result


def _run_round(call: Call) -> float:
    """Return the shortest time. A short call runs at least twice, as its first run refills the processor's caches."""
    deadline, times = time.perf_counter() + _SECONDS_PER_ROUND, []
    while not times or (len(times) < 2 and times[0] < 0.05) or time.perf_counter() < deadline:
        times.append(time_call(call)[0])
    return min(times)


def measure_best_times(*calls: Call) -> list[float]:
    """The calls alternate, so that a change in the machine's load affects all of them."""
    gc.collect(0)
    deadline = time.perf_counter() + _MIN_SECONDS_PER_CALL * len(calls)
    best_times, round_count = list(map(_run_round, calls)), 1
    while round_count < _MIN_ROUND_COUNT or time.perf_counter() < deadline:
        best_times, round_count = list(map(min, best_times, map(_run_round, calls))), round_count + 1
    return best_times


class Comparison(NamedTuple):
    kdnn_seconds: float
    peer_seconds: float
    peer_name: str

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.kdnn_seconds

    def to_cells(self) -> list[Any]:
        peer_cell = f"{format_duration(self.peer_seconds)} ({self.peer_name})"
        return [format_duration(self.kdnn_seconds), peer_cell, self.ratio]


def compare_calls(name: str, kdnn_call: Call, peer_calls: Mapping[str, Call], check: Check | None = None) -> Comparison:
    """A peer's settings follow a colon in its name. All run once, and the fastest then alternate with kdnn."""
    result, peer_times = kdnn_call(), {}
    for peer_name, call in peer_calls.items():
        peer_times[peer_name], peer_result = time_call(call)
        if check:
            check(result, peer_result, peer_name)
        if peer_times[peer_name] < 0.05:
            peer_times[peer_name] = min(time_call(call)[0] for _ in range(2))
        del peer_result
    del result
    max_seconds = 2 * min(peer_times.values())
    contenders = [each for each in sorted(peer_times, key=peer_times.__getitem__) if peer_times[each] < max_seconds]
    contenders = contenders[:_MAX_CONTENDER_COUNT]
    kdnn_seconds, *contender_times = measure_best_times(kdnn_call, *(peer_calls[each] for each in contenders))
    for peer_name, seconds in zip(contenders, contender_times, strict=True):
        peer_times[peer_name] = min(peer_times[peer_name], seconds)
    fastest_name = min(peer_times, key=peer_times.__getitem__)
    comparison = Comparison(kdnn_seconds, peer_times[fastest_name], fastest_name.partition(":")[0])
    print(f"  {name}:", *comparison.to_cells()[:2], f"{comparison.ratio:.2f}", file=sys.stderr)
    return comparison
