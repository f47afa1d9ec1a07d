"""From one thread to every core. Run it on a machine with many."""

import os
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import nearest
from benchmarks.datasets import generate_uniform, load_clouds, split_rows
from benchmarks.machine import describe_machine
from benchmarks.report import Results, append_means, format_duration, format_table
from benchmarks.timing import measure_best_times
from kdnn import KDTree


def _measure_speedups(core_count: int) -> str:
    points, queries = generate_uniform(2 * 10**6), generate_uniform(10**6, seed=1)
    tree = KDTree(points)
    jobs = {
        "build": partial(KDTree, points),
        "1,000,000 queries, k=1": partial(tree.query, queries, 1),
        "1,000,000 queries, k=10": partial(tree.query, queries, 10),
        "`query_self`, k=10": partial(tree.query_self, 10),
        "`query_pairs`, array": partial(tree.query_pairs, 0.01, output_type="ndarray"),
    }
    counts, rows = [2**power for power in range(core_count.bit_length())], []
    for name, job in jobs.items():
        results = [job(workers=count) for count in (1, core_count)]
        np.testing.assert_array_equal(*(each.query(queries[:999]) if name == "build" else each for each in results))
        serial_seconds, *times = measure_best_times(*(partial(job, workers=count) for count in counts))
        rows.append([name, format_duration(serial_seconds), *(serial_seconds / seconds for seconds in times)])
    return format_table(["2,000,000 uniform points", "One thread", *(f"Speedup on {n}" for n in counts[1:])], rows)


def run_section(directory: Path | None) -> Results:
    core_count = os.process_cpu_count()
    clouds = load_clouds(directory)
    rows = [[name, *nearest.compute_ratios(name, *split_rows(clouds[name]), core_count)] for name in clouds]
    table = format_table([f"Against the fastest peer, {core_count} threads", *nearest.COLUMNS], append_means(rows))
    yield "threads", f"{describe_machine()}\n\n{table}\n\n{_measure_speedups(core_count)}"
