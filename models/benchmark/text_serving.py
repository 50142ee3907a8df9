"""Output tokens a second from a Generator, and then through smalti-text to streaming clients.

python -m models.benchmark.text_serving MODEL --clients 256 --prompt 128 --output 128
python -m models.benchmark.text_serving MODEL --simulate 16000

With --simulate, a clock stands in for the model, and shows what the server itself can carry.
"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import uvloop

import smalti
from smalti.text._cli.main import main as smalti_text
from smalti.text._models.folder import open_folder

TOKENS = range(260, 400)  # Ordinary ones, in most vocabularies


class Clock:
    """A Generator that gives each sequence a token at every step, at `rate` tokens a second.

    At a rate of zero it takes a step whenever it is asked, so that every token is a write.
    """

    context_length, vocabulary_size, device = 1 << 20, 0, "a clock"
    device_failure = str

    def __init__(self, rate: float, sequences: int) -> None:
        self._period = sequences / rate if rate else 0
        self._left: dict[int, int] = {}
        self._requests = 0
        self._next_step = 0.0

    def submit(self, *_: object, max_tokens: int, **__: object) -> int:
        if not self._left:
            self._next_step = time.monotonic()
        self._requests += 1
        self._left[self._requests] = max_tokens
        return self._requests

    def cancel(self, request: int) -> None:
        self._left.pop(request, None)

    def wait(self, _: float | None = None) -> list[smalti.TokenEvent]:
        time.sleep(max(0, self._next_step - time.monotonic()))
        steps = 1 + int((time.monotonic() - self._next_step) / self._period) if self._period else 1
        self._next_step += steps * self._period
        return [event for _ in range(steps) for event in self._step()]

    def _step(self) -> Iterator[smalti.TokenEvent]:
        for request, left in list(self._left.items()):
            self._left[request] = left - 1
            if left == 1:
                del self._left[request]
            token = TOKENS[(request + left) % len(TOKENS)]
            yield smalti.TokenEvent(request, token, None, [], None if left > 1 else "length", None)


def prompt_of(args: argparse.Namespace) -> list[int]:
    return random.choices(TOKENS, k=args.prompt)


def time_engine(
    generator: smalti.Generator | Clock, args: argparse.Namespace, rounds: int
) -> float:
    """Each client sends its next request when its last has finished."""

    def submit() -> None:
        generator.submit(prompt_of(args), smalti.Sampling(temperature=0), max_tokens=args.output)

    start, unfinished = time.monotonic(), args.clients * rounds
    for _ in range(args.clients):
        submit()
    while unfinished:
        for event in generator.wait():
            assert not event.error, event.error
            if event.finish_reason:
                unfinished -= 1
                if unfinished >= args.clients:
                    submit()
    return float(args.clients * rounds * args.output) / (time.monotonic() - start)


async def stream(port: int, args: argparse.Namespace, rounds: int) -> list[float]:
    """One client's seconds to each first token. It reads bytes, so as to take little of the CPU."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 26)
    waits = []
    for _ in range(rounds):
        request = {"model": "m", "prompt": prompt_of(args), "max_tokens": args.output}
        request |= {"temperature": 0, "ignore_eos": True}
        body = json.dumps(request | {"stream": True, "stream_options": {"include_usage": True}})
        head = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        start = time.monotonic()
        writer.write((head + body).encode())
        header = await reader.readuntil(b"\r\n\r\n")  # It comes with the first token
        waits.append(time.monotonic() - start)
        assert header.startswith(b"HTTP/1.1 200"), header + await reader.read(1000)
        events = await reader.readuntil(b"\r\n0\r\n\r\n")
        assert b'"completion_tokens":%d,' % args.output in events, events[-500:]
    writer.close()
    return waits


def time_clients(port: int, args: argparse.Namespace, rounds: int) -> tuple[float, list[float]]:
    async def all_clients() -> list[list[float]]:
        return await asyncio.gather(*(stream(port, args, rounds) for _ in range(args.clients)))

    start = time.monotonic()
    waits = [wait for client in uvloop.run(all_clients()) for wait in client]
    return len(waits) * args.output / (time.monotonic() - start), waits


def cpu_seconds(process: int) -> float:
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def time_server(args: argparse.Namespace) -> float:
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--be-the-server"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            while not (
                found := re.search(r"listening on .*:(\d+)", line := server.stderr.readline())
            ):
                print(line or sys.exit("the server has ended"), end="", file=sys.stderr)
            time_clients(int(found[1]), args, 1)
            before = cpu_seconds(server.pid)
            rate, waits = time_clients(int(found[1]), args, args.rounds)
            cost = (cpu_seconds(server.pid) - before) / (len(waits) * args.output)
        finally:
            server.terminate()
    print(f"through HTTP: {rate:,.0f} tokens/s, and {cost * 1e6:.1f} µs of the server's CPU each")
    first = statistics.median(waits), statistics.quantiles(waits, n=100, method="inclusive")[-1]
    print("time to first token: median {:.3f} s, 99th percentile {:.3f} s".format(*first))
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.text_serving",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", help="as for smalti-text")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--prompt", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("--output", type=int, default=128, help="tokens in each reply")
    parser.add_argument("--rounds", type=int, default=4, help="requests from each client")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision")
    parser.add_argument("--max-step-tokens", type=int, default=512)
    parser.add_argument("--simulate", type=float, metavar="RATE", help="0 is without a limit")
    parser.add_argument("--be-the-server", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()

    length = args.prompt + args.output
    options = {"device": args.device, "context_length": length, "max_sequences": args.clients}
    options |= {
        "cache_tokens": args.clients * (length + 16),
        "max_step_tokens": args.max_step_tokens,
    }
    options |= {"precision": args.precision} if args.precision else {}
    clock = None if args.simulate is None else Clock(args.simulate, args.clients)
    if args.be_the_server:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        sys.argv[1:] = ["serve", f"m={args.model}", "--port=0", *flags]
        if clock:
            mock.patch("smalti.text._models.decoder.Generator", return_value=clock).start()
        return smalti_text()

    generator = clock or smalti.Generator(open_folder(args.model).onnx, **options)
    time_engine(generator, args, 1)
    engine = time_engine(generator, args, args.rounds)
    del generator  # The server needs its memory
    print(f"the engine alone: {engine:,.0f} tokens/s")
    print(f"HTTP has {time_server(args) / engine:.0%} of the engine's rate")


if __name__ == "__main__":
    main()
