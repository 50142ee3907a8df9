import argparse
import dataclasses
import logging
import signal
import sys

from smalti._errors import Error, InvalidInput, Unsupported
from smalti.text._cli.arguments import model_options, parse_arguments
from smalti.text._cli.chat import chat
from smalti.text._models.choice import Wishes
from smalti.text._models.decoder import Decoder
from smalti.text._models.folder import open_folder, read_text
from smalti.text._server.access import is_loopback
from smalti.text._server.app import create_app
from smalti.text._server.listen import bind, listen
from smalti.text._server.refusal import log
from smalti.text._server.settings import ServerOptions


def _chat(arguments: argparse.Namespace) -> None:
    folder = open_folder(arguments.model)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # To end quietly in a pipeline
    if folder.task() != "generate":
        raise InvalidInput(f"{folder.name} is an encoder, which cannot chat: serve it")
    options = model_options(arguments)
    if not folder.engine:
        options = dataclasses.replace(options, max_sequences=1)
    model = Decoder(folder, options)
    log.info("%s: on %s, for up to %d tokens", folder.name, model.device, model.context_length)
    sampling = dataclasses.replace(model.sampling, seed=arguments.seed)
    if arguments.temperature is not None:
        sampling = dataclasses.replace(sampling, temperature=arguments.temperature)
    chat(model, Wishes(sampling=sampling, max_tokens=arguments.max_tokens), arguments.system)


def _serve(arguments: argparse.Namespace) -> None:
    listener = bind(arguments.host, arguments.port)
    is_local = is_loopback(listener.getsockname()[0])
    server = ServerOptions(
        token=read_text(arguments.token_file).strip() if arguments.token_file else None,
        allowed_hosts=arguments.allowed_host or ([] if is_local else ["*"]),
        max_body=arguments.max_body,
        max_memory=arguments.max_memory,
        client_timeout=arguments.client_timeout,
        request_timeout=arguments.request_timeout,
    )
    app = create_app(arguments.models, model_options(arguments), server)
    listen(app, listener, arguments.max_connections, server.client_timeout)


def main() -> None:
    """Exits with the statuses of the smalti command."""
    arguments = parse_arguments()
    logging.basicConfig(format="smalti-text: %(message)s")
    log.setLevel(logging.INFO)
    try:
        {"chat": _chat, "serve": _serve}[arguments.command](arguments)
    except Error as error:
        log.error("%s", error)
        sys.exit(
            2 if isinstance(error, InvalidInput) else 3 if isinstance(error, Unsupported) else 1
        )
    except KeyboardInterrupt:
        sys.exit(130)
