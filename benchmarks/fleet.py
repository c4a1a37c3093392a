"""What the gateway costs, saves and holds: python benchmarks/fleet.py [--only PART ...]"""

import argparse
import asyncio
import json
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from itertools import cycle
from pathlib import Path

import httpx
import uvloop
from serving import serving

from truestep.tools.bench.load import BenchClient

SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))


def ids(count: int) -> list[int]:
    return random.choices(range(100, 49_000), k=count)


def url_of(server: httpx.Client) -> str:
    return str(server.base_url).rstrip("/")


@contextmanager
def gateway(backends: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Its URL and its process id."""
    command = [sys.executable, "-m", "truestep", "gateway", "--port", "0", "--backend", *backends]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (found := re.search(r"Serving on (\S+)\n", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise SystemExit(text)
                time.sleep(0.05)
            yield found[1], process.pid
        finally:
            process.terminate()


def cpu_seconds(pid: int) -> float:
    """Of the main thread, which runs the event loop. Unlike `stat`, this is not counted in ticks."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


async def complete(
    urls: Sequence[str], model: str, prompts: list[list[int]], tokens: int, at_once: int, stream: bool = False
) -> None:
    """Send the prompts to the servers in turn."""
    clients, slots = [BenchClient("", url, model=model) for url in urls], asyncio.Semaphore(at_once)

    async def send(client: BenchClient, prompt: list[int]) -> None:
        async with slots:
            await client.complete(prompt, tokens, stream=stream)

    async with AsyncExitStack() as stack:
        for client in clients:
            await stack.enter_async_context(client.connected())
        await asyncio.gather(*map(send, cycle(clients), prompts))


def throughput(args: argparse.Namespace) -> None:
    """16 streams of 32 + 48 tokens, direct and through the gateway in turn."""
    model, streams, tokens = args.model or MEDIUM, 16, 48
    with (
        serving(model, "--speculate", "off") as (server, _),
        gateway([url_of(server)]) as (url, pid),
    ):

        def rate(url: str) -> float:
            started = time.perf_counter()
            asyncio.run(
                complete([url], model, [ids(32) for _ in range(streams)], tokens, streams, stream=True)
            )
            return streams * tokens / (time.perf_counter() - started)

        rate(url)
        before, started = cpu_seconds(pid), time.perf_counter()
        pairs = []
        for turn in range(args.rounds):
            rates = {each: rate(each) for each in (url, url_of(server))[:: 1 if turn % 2 else -1]}
            pairs.append((rates[url], rates[url_of(server)]))
        share = (cpu_seconds(pid) - before) / (time.perf_counter() - started) * 2
    kept = [through / direct for through, direct in pairs]
    through, direct = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"throughput  {through:.0f} tokens/s, against {direct:.0f} direct: {statistics.median(kept):.1%} "
        f"({min(kept):.1%}-{max(kept):.1%}); the gateway takes {share:.1%} of a core"
    )


def prefixes(args: argparse.Namespace) -> None:
    """8 prefixes of 512 tokens, each with eight 16-token suffixes, shuffled, over 2 replicas."""
    model, flags = args.model or SMALL, ("--threads", "1", "--kv-cache-tokens", "16384")
    with serving(model, *flags) as (a, _), serving(model, *flags) as (b, _):
        replicas = [url_of(a), url_of(b)]

        def computed() -> float:
            pages = a.get("/metrics").text + b.get("/metrics").text
            names = ("prompt_tokens", "prefix_cache_hits")
            tokens, hits = (
                sum(map(float, re.findall(rf"^truestep:{x}_total (\S+)", pages, re.M))) for x in names
            )
            return tokens - hits

        def cost(urls: Sequence[str], at_once: int) -> float:
            random.seed(0)
            heads = [ids(512) for _ in range(8)]
            prompts = random.sample([head + ids(16) for head in heads for _ in range(8)], 64)
            for url in urls:
                httpx.post(f"{url}/reset_prefix_cache", trust_env=False).raise_for_status()
            before = computed()
            asyncio.run(complete(urls, model, prompts, 4, at_once))
            return computed() - before

        in_turn = cost(replicas, 8)
        with gateway(replicas) as (url, _):
            for at_once in args.at_once:
                routed = cost([url], at_once)
                print(
                    f"prefixes    {at_once} at once: {routed:.0f} prompt tokens computed, "
                    f"against {in_turn:.0f} by round-robin: {routed / in_turn:.1%}"
                )


class Caller(asyncio.Protocol):
    """Sends one request a number of times over one connection, and counts the tokens."""

    def __init__(self, body: dict[str, object], times: int) -> None:
        data = json.dumps({"prompt": ids(64), **body}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        self.request = head + b"Content-Length: %d\r\n\r\n%s" % (len(data), data)
        self.ending = b"0\r\n\r\n" if body.get("stream") else b"}}"
        self.left, self.received, self.first = times, bytearray(), 0.0
        self.ended: asyncio.Future[float] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        transport.write(self.request)

    def data_received(self, data: bytes) -> None:
        self.first = self.first or time.perf_counter()
        self.received += data
        if self.received.endswith(self.ending):
            self.left -= 1
            self.transport.write(self.request) if self.left else self.transport.close()

    def connection_lost(self, _: Exception | None) -> None:
        self.ended.set_result(time.perf_counter())


async def call(url: str, callers: int, times: int, **body: object) -> tuple[int, float, float]:
    """The tokens received, the seconds in all, and the seconds for which every caller was being served."""
    loop, port, started = asyncio.get_running_loop(), httpx.URL(url).port, time.perf_counter()
    made = [Caller(body, times) for _ in range(callers)]
    await asyncio.gather(*(loop.create_connection(lambda c=caller: c, "127.0.0.1", port) for caller in made))
    ends = await asyncio.gather(*(caller.ended for caller in made))
    if failed := [caller for caller in made if caller.left or b'"error"' in caller.received]:
        raise SystemExit(f"{len(failed)} callers failed, one with {bytes(failed[0].received[-500:])!r}")
    tokens = sum(caller.received.count(b" word") for caller in made)
    return tokens, max(ends) - started, min(ends) - max(caller.first for caller in made)


@contextmanager
def stand_in_fleet(count: int) -> Iterator[tuple[str, int]]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    command = [sys.executable, str(Path(__file__).with_name("stand_ins.py")), str(count)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as replicas,
        gateway(replicas.stdout.readline().split()) as started,
    ):
        yield started


def stream_at(url: str, pid: int, args: argparse.Namespace, rate: int) -> str:
    each, before = rate * args.seconds, cpu_seconds(pid)
    tokens, seconds, together = uvloop.run(
        call(url, args.streams, 1, stream=True, max_tokens=each + 1, interval=1 / rate, together=args.streams)
    )
    assert tokens == args.streams * (each + 1), "tokens were lost"
    assert together > 0, "the streams were never all open at once"
    cpu = cpu_seconds(pid) - before
    return (
        f"{args.streams} streams at {rate} tokens/s, all open for {together:.1f} s: "
        f"{tokens / seconds:,.0f} tokens/s on {cpu / seconds:.0%} of a core, "
        f"{cpu / tokens * 1e6:.0f} µs each; {args.seconds} s of tokens took {seconds:.1f} s"
    )


def streams(args: argparse.Namespace) -> None:
    """1,000 streams over 100 stand-in replicas."""
    with stand_in_fleet(args.replicas) as (url, pid):
        print("streams    ", stream_at(url, pid, args, 5))
        page = httpx.get(f"{url}/metrics", trust_env=False).text
        shares, failures = (
            list(map(float, re.findall(rf'outcome="{x}"}} (\S+)', page))) for x in ("answered", "failed")
        )
        peak = int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
    print(
        f"            {len(shares)} replicas had {min(shares):.0f} to {max(shares):.0f} streams each; "
        f"{sum(failures):.0f} attempts failed; the gateway's peak memory was {peak >> 10} MiB"
    )


def ceiling(args: argparse.Namespace) -> None:
    """Ever faster streams, then whole replies as fast as they come."""
    with stand_in_fleet(args.replicas) as (url, pid):
        for rate in args.rates:
            print("ceiling    ", stream_at(url, pid, args, rate), flush=True)
        before = cpu_seconds(pid)
        count, seconds, _ = uvloop.run(call(url, 32, 20 * args.seconds, max_tokens=1))
        cpu = cpu_seconds(pid) - before
    print(f"ceiling     {count / seconds:,.0f} whole replies/s, {cpu / count * 1e6:.0f} µs of a core each")


def main() -> None:
    parts = {part.__name__: part for part in (throughput, prefixes, streams, ceiling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), metavar="PART")
    parser.add_argument("--model", help=f"default: {MEDIUM} for throughput, {SMALL} for prefixes")
    parser.add_argument("--rounds", type=int, default=4, help="pairs of throughput runs")
    parser.add_argument("--at-once", type=int, nargs="+", default=[8, 64], help="prefixed requests in flight")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--replicas", type=int, default=100)
    parser.add_argument("--seconds", type=int, default=10, help="the length of a stand-in's stream")
    parser.add_argument("--rates", type=int, nargs="+", default=[10, 20, 50], help="a stream's tokens/s")
    args = parser.parse_args()
    for name in args.only:
        parts[name](args)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
