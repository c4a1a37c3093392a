"""Sends one round's traffic to one server."""

import threading
from dataclasses import dataclass
from time import perf_counter

from truestep.tools.bench.client import Client, Timing
from truestep.tools.bench.workloads import Traffic, Workload


@dataclass(frozen=True)
class Round:
    throughput: float  # counted tokens a second, from the first request to the last reply
    timings: list[Timing]


def run_round(client: Client, workload: Workload, traffic: Traffic) -> Round:
    """After a failure nothing more is sent. It is raised once the server is idle, to spare the next one."""
    if workload.primed:
        client.complete(traffic.shared, 1)
    slots = threading.Semaphore(workload.concurrency or workload.requests)
    failed = threading.Event()
    timings: list[Timing] = []
    errors: list[Exception] = []
    stream, score = workload.stream, workload.counts == "scored"

    def send(prompt: list[int], due: float | None) -> None:
        try:
            timings.append(
                client.complete(prompt, workload.output_tokens, stream=stream, score=score, due=due)
            )
        except Exception as error:
            errors.append(error)
            failed.set()
        finally:
            slots.release()

    threads = []
    start = perf_counter()
    for prompt, arrival in zip(traffic.prompts, traffic.arrivals, strict=True):
        slots.acquire()
        if failed.wait(start + arrival - perf_counter()):
            break
        # At a set rate, latency runs from when a request was due, so a client that lags cannot hide a stall.
        due = start + arrival if workload.rate else None
        # A daemon, so that Ctrl-C need not wait for a reply.
        threads.append(threading.Thread(target=send, args=(prompt, due), daemon=True))
        threads[-1].start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return Round(workload.counted_tokens / (max(timing.end for timing in timings) - start), timings)
