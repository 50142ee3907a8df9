"""The command's flags."""

import argparse
import dataclasses
import re
import typing
from collections.abc import Callable
from pathlib import Path

import smalti
from smalti._arguments import Precision
from smalti.text._models.options import ModelOptions, Pooling
from smalti.text._server.settings import ServerOptions

_MODEL = "a folder, a name on the Hugging Face Hub, an .onnx file in either, or a .smalti file"
_DEFAULTS = dataclasses.asdict(ModelOptions()) | dataclasses.asdict(ServerOptions())


def _within(kind: type[int | float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return value

    return number


def _size(text: str) -> int:
    found = re.fullmatch(r"([1-9]\d*) ?(?:([kmg])i?)?b?", text.lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text} is not a size, such as 64MiB")
    return int(found[1]) << 10 * " kmg".index(found[2] or " ")


def _add_limit(
    group: argparse._ActionsContainer, flag: str, kind: Callable[[str], float], help: str
) -> None:
    default = _DEFAULTS[flag[2:].replace("-", "_")]
    group.add_argument(flag, type=kind, default=default, metavar="N", help=f"{help} [{default}]")


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda:1 and so on")
    parser.add_argument("--precision", choices=typing.get_args(Precision))
    _add_limit(parser, "--threads", _within(int, 0, 4096), "on the CPU; 0 is one for each core")
    parser.add_argument("--chat-template", type=Path, metavar="FILE", help="in place of its own")
    tokens = _within(int, 0, 2**30)
    _add_limit(parser, "--context-length", tokens, "tokens in a sequence; 0 takes the model's")
    _add_limit(parser, "--cache-tokens", tokens, "tokens in the KV cache; 0 takes the default")
    parser.add_argument("--fp8-cache", action="store_true", help="round the KV cache to float8")
    _add_limit(parser, "--max-step-tokens", _within(int, 1, 2**20), "tokens in one run of a model")


def _add_chat(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    _add_model_flags(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument("--temperature", type=_within(float, 0, 2), help="0 is greedy")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--max-tokens", type=_within(int, 1, 2**30), metavar="N", help="in a reply")


def _add_serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="[NAME=]MODEL", help=_MODEL)
    _add_model_flags(parser)
    parser.add_argument(
        "--deterministic",
        action="store_true",
        help="no request changes another's answer: no batching, and no background compilation",
    )
    parser.add_argument("--pooling", choices=typing.get_args(Pooling), help="for embeddings")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("--port", type=_within(int, 0, 65535), default=8000, help="0 is a free one")
    parser.add_argument(
        "--allowed-host",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        metavar="NAME",
        help="a name that requests may have in Host, such as a proxy's; * allows any",
    )
    parser.add_argument("--token-file", type=Path, metavar="FILE", help="holds the bearer token")
    limits = parser.add_argument_group("limits")
    count, seconds = _within(int, 1, 1_000_000), _within(float, 0.01, 86400)
    _add_limit(limits, "--max-body", _size, "bytes in a request's body, as 64MiB")
    _add_limit(limits, "--max-memory", _size, "bytes in the bodies of all requests under way")
    _add_limit(limits, "--max-sequences", count, "sequences that a model runs at once")
    _add_limit(limits, "--max-queue", count, "requests that wait for one model")
    limits.add_argument("--max-connections", type=count, default=1024, metavar="N", help="[1024]")
    _add_limit(limits, "--client-timeout", seconds, "seconds to wait for a client")
    _add_limit(limits, "--request-timeout", seconds, "seconds for a request to queue and run")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="smalti-text", description="Text from ONNX language models", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"smalti-text {smalti.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_chat(commands.add_parser("chat", help="talk to a model", allow_abbrev=False))
    _add_serve(commands.add_parser("serve", help="serve OpenAI's API", allow_abbrev=False))
    return parser.parse_args()


def model_options(arguments: argparse.Namespace) -> ModelOptions:
    names = {field.name for field in dataclasses.fields(ModelOptions)}
    return ModelOptions(**{name: it for name, it in vars(arguments).items() if name in names})
