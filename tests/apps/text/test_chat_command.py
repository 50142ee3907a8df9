"""smalti-text chat, in a pipeline and on a terminal."""

import os
import pty
import select
import signal
import subprocess
from pathlib import Path

from tests.apps.server.harness import TEXT_COMMAND, environment_of
from tests.apps.text.decoders import GREETING, write_decoder
from tests.apps.text.encoders import write_embedder

COMMAND = [*TEXT_COMMAND, "chat", "--device", "cpu", "--temperature", "0"]


def chat(folder: Path, typed: str, *flags: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [*COMMAND, folder, *flags],
        input=typed,
        env=environment_of(),
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_keeps_the_conversation_until_it_is_cleared(tmp_path: Path) -> None:
    template = tmp_path / "own.jinja"
    third_turn = "{% if messages[2] and messages[2].content == GREETING %}".replace(
        "GREETING", repr(GREETING)
    )
    template.write_text(third_turn + "@escape{% else %}<|assistant|>{% endif %}")
    flags = "--chat-template", str(template), "--system", "Be brief"
    done = chat(write_decoder(tmp_path), "\ufeffa\r\n\r\nb\r\n/clear\r\nc", *flags)
    assert (done.returncode, done.stdout.splitlines()) == (0, [GREETING, "a[2Jb", GREETING])
    assert len(done.stderr.splitlines()) == 1, done.stderr


def test_continues_text_without_a_template(tmp_path: Path) -> None:
    done = chat(write_decoder(tmp_path, None), "@call\n" + "a " * 999, "--max-tokens", "1")
    assert (done.returncode, done.stdout) == (2, "Wait.\n")
    assert "no chat template" in done.stderr
    assert "the model takes 512" in done.stderr


def test_refuses_an_encoder(tmp_path: Path) -> None:
    done = chat(write_embedder(tmp_path), "")
    assert (done.returncode, "cannot chat" in done.stderr) == (2, True)


def test_ctrl_c_stops_a_reply_and_not_the_conversation(tmp_path: Path) -> None:
    write_decoder(tmp_path, "{{ messages[-1].content }}")
    ours, theirs = pty.openpty()

    def read_until(text: str, count: int = 1) -> None:
        seen = b""
        while seen.count(text.encode()) < count:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 1 << 16)

    command = [*COMMAND, tmp_path, "--context-length", "200000"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment_of()) as process:
        try:
            read_until("> ")
            os.write(ours, b"tiles\n")
            read_until("", 500)  # So many bytes of a reply that does not end
            process.send_signal(signal.SIGINT)
            read_until("\n> ")
            os.write(ours, b"@call\n")
            read_until("</call>\r\n> ")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
