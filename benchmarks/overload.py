"""Overloads a running server of your own, and times its refusals and its `/health` meanwhile.

Usage: python benchmarks/overload.py burst|half-bodies [--port 8000] [--connections N]
"""

import argparse
import asyncio
import json
import resource
import time
from collections import defaultdict

HOST = "127.0.0.1"
PATIENCE_S = 120
TINY = json.dumps({"prompt": "Hello", "max_tokens": 1}).encode()

Result = tuple[str, float]  # the status, and the seconds until it came


async def send(port: int, path: str, body: bytes = b"", *, withheld: int = 0) -> Result:
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
    message = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
    started = time.monotonic()
    try:
        async with asyncio.timeout(PATIENCE_S):
            reader, writer = await asyncio.open_connection(HOST, port)
            try:
                writer.write(message[: len(message) - withheld])
                status = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
            finally:
                writer.close()
    except (OSError, EOFError) as error:
        status = type(error).__name__
    return status, time.monotonic() - started


def report(name: str, results: list[Result]) -> None:
    by_status = defaultdict(list)
    for status, seconds in sorted(results):
        by_status[status].append(seconds)
    for status, times in by_status.items():
        median = times[len(times) // 2]
        print(f"{name}: {len(times)} x {status}, median {median:.2f} s, longest {times[-1]:.2f} s")


async def run(port: int, connections: int, withheld: int) -> None:
    path = "/v1/completions"
    await send(port, path, TINY)
    load = asyncio.gather(*(send(port, path, TINY, withheld=withheld) for _ in range(connections)))
    probes, others = [], []
    while not load.done():
        probes.append(asyncio.create_task(send(port, "/health")))
        await asyncio.wait([load], timeout=0.25)
        if withheld:
            others.append(asyncio.create_task(send(port, path, TINY)))
    report("load", await load)
    report("/health", await asyncio.gather(*probes))
    report("whole requests", await asyncio.gather(*others))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["burst", "half-bodies"])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--connections", type=int, help="Default: 2,000, or 1,050 half bodies.")
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    connections, withheld = (2000, 0) if arguments.kind == "burst" else (1050, len(TINY) // 2)
    asyncio.run(run(arguments.port, arguments.connections or connections, withheld))


if __name__ == "__main__":
    main()
