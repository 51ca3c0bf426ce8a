"""Two threads for work on constants, so that one computes while the other waits for a file."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

THREADS = 2  # each holds a slab and a tile. Writes to one file take turns, so more would gain little

Job = Callable[[], object]


def run_all(jobs: Iterable[Job]) -> None:
    """After an error or Ctrl-C, only the jobs that have started are finished, and nothing runs on after that."""
    jobs = iter(jobs)
    first = list(itertools.islice(jobs, 2))
    if len(first) < 2:
        for job in first:
            job()
        return
    pool, running = ThreadPoolExecutor(THREADS), set[Future[object]]()
    try:
        for job in itertools.chain(first, jobs):
            if len(running) > 2 * THREADS:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for each in done:
                    each.result()
            running.add(pool.submit(job))
        for each in running:
            each.result()
    finally:
        pool.shutdown(cancel_futures=True)
