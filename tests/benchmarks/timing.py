"""Timing, for all the benchmarks."""

import statistics
import subprocess
import time


def samples_in_turn(jobs, rounds, *, calls=1, between=lambda: None):
    """The times of each job. They take turns, so that the machine's moods touch all alike."""
    samples = [[] for _ in jobs]
    for _ in range(rounds):
        for job, times in zip(jobs, samples, strict=True):
            between()
            for _ in range(calls):
                start = time.perf_counter()
                kept = job()  # freeing it is not the job's time
                times.append(time.perf_counter() - start)
                del kept
    return samples


def medians(rounds, *jobs, **keywords):
    return list(map(statistics.median, samples_in_turn(jobs, rounds, **keywords)))


def best_time(job, seconds=3, between=lambda: None):
    """Of up to twenty runs: as many as fit into `seconds`, and at least two unless the first is long."""
    times = []
    while sum(times) < seconds * (4 if len(times) == 1 else 1) and len(times) < 20:
        times += samples_in_turn([job], 1, between=between)[0]
    return min(times)


def let_threads_settle():
    """After a run, a session's threads spin for a while on the cores that the next one needs."""
    time.sleep(0.1)


def process(*command):
    return lambda: subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
