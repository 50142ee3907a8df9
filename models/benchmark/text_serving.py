"""Output tokens a second from a Generator, and then through smalti-text to streaming clients.

python -m models.benchmark.text_serving MODEL --clients 256 --prompt 128 --output 128
python -m models.benchmark.text_serving MODEL --simulate 16000

Both times are of one Generator. An ONNX file that has no tokenizer gets a synthetic one.
With --simulate, a clock stands in for the model, and shows what the server itself can carry.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import random
import signal
import statistics
import string
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import tokenizers
import uvloop

import smalti
from smalti.text import ModelOptions, ServerOptions, create_app
from smalti.text._models.folder import open_folder
from smalti.text._server.listen import bind, listen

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


def write_synthetic_folder(folder: Path, onnx: Path, vocabulary: int) -> None:
    """The tokens are the bytes, then words of four letters, and last the end of a text."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    words = ("\u0120" + "".join(it) for it in itertools.product(string.ascii_letters, repeat=4))
    pieces = itertools.islice(itertools.chain(sorted(byte_level.alphabet()), words), vocabulary - 1)
    ids = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"architectures": ["ForCausalLM"], "eos_token_id": vocabulary - 1}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.onnx").symlink_to(onnx)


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


def cpu_seconds(task: str) -> float:
    fields = Path(f"/proc/{task}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def be_the_clients(server: int, port: int, args: argparse.Namespace) -> float:
    time_clients(port, args, 1)
    tasks = f"{server}", f"{server}/task/{server}"
    before = list(map(cpu_seconds, tasks))
    rate, waits = time_clients(port, args, args.rounds)
    tokens = len(waits) * args.output
    process, loop = ((cpu_seconds(it) - t) / tokens for it, t in zip(tasks, before, strict=True))
    print(
        f"through HTTP: {rate:,.0f} tokens/s, and {process * 1e6:.1f} µs of the server's CPU each"
    )
    print(f"the server's event loop is busy for {loop * rate:.0%} of the time")
    first = statistics.median(waits), statistics.quantiles(waits, n=100, method="inclusive")[-1]
    print(
        "time to first token: median {:.3f} s, 99th percentile {:.3f} s".format(*first), flush=True
    )
    return rate


def time_server(generator: smalti.Generator | Clock, model: str, args: argparse.Namespace) -> float:
    """This process serves, so that the model is loaded once, and another is the clients."""
    with mock.patch("smalti.text._models.decoder.Generator", return_value=generator):
        app = create_app([f"m={model}"], ModelOptions(max_sequences=args.clients))
    listener = bind("127.0.0.1", 0)
    listener.listen(args.clients)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        rate = clients.submit(be_the_clients, os.getpid(), listener.getsockname()[1], args)
        rate.add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGTERM))  # Ends `listen`
        listen(app, listener, 2 * args.clients, ServerOptions().client_timeout)
    return rate.result()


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
    args = parser.parse_args()

    start, folder = time.monotonic(), open_folder(args.model)
    length = args.prompt + args.output
    generator: smalti.Generator | Clock
    if args.simulate is None:
        generator = smalti.Generator(
            folder.onnx,
            device=args.device,
            precision=args.precision,
            context_length=length,
            cache_tokens=args.clients * (length + 16),
            max_sequences=args.clients,
            max_step_tokens=args.max_step_tokens,
        )
        print(f"load: {time.monotonic() - start:.1f} s", flush=True)
    else:
        generator = Clock(args.simulate, args.clients)
    time_engine(generator, args, 1)
    engine = time_engine(generator, args, args.rounds)
    print(f"the engine alone: {engine:,.0f} tokens/s", flush=True)
    with tempfile.TemporaryDirectory() as synthetic:
        if not (has_tokenizer := folder.find("tokenizer.json")):
            vocabulary = generator.vocabulary_size or TOKENS.stop + 1
            write_synthetic_folder(Path(synthetic), folder.onnx, vocabulary)
        server = time_server(generator, args.model if has_tokenizer else synthetic, args)
    print(f"HTTP has {server / engine:.0%} of the engine's rate")


if __name__ == "__main__":
    main()
