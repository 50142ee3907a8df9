"""A process that tries cases, and is replaced when one crashes or hangs it."""

import multiprocessing
import os
import traceback
from multiprocessing.connection import Connection

import smalti
from tests.differential.case import Case
from tests.differential.engine import Engine
from tests.differential.generate import generate
from tests.differential.trial import Outcome, Verdict, try_case

# A seed and the subject that it must draw, if any; or a case that is already made.
Task = tuple[int, str | None] | Case


def serve(connection: Connection, engine: Engine) -> None:
    os.setpgrp()  # So that a signal to the whole job reaches only the runner
    # While one session lives so does a GPU's context, which is slow to make.
    _anchor = smalti.InferenceSession(
        generate(0, "Abs").model.SerializeToString(), device=engine.device
    )
    while True:
        task = connection.recv()
        try:
            outcome = try_case(task if isinstance(task, Case) else generate(*task), engine)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            outcome = Outcome(Verdict.BROKEN, f"{error!r} at {place.filename}:{place.lineno}")
        connection.send(outcome)


class Worker:
    def __init__(self, engine: Engine, patience: float) -> None:
        self.engine, self.patience = engine, patience
        self.start()

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, self.engine), daemon=True)
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()

    def attempt(self, task: Task) -> Outcome:
        try:
            self.connection.send(task)
            answered = self.connection.poll(self.patience)
            outcome = (
                self.connection.recv()
                if answered
                else Outcome(Verdict.HANG, f"no answer in {self.patience:g} s")
            )
        except (EOFError, ConnectionError):
            self.process.join()
            outcome = Outcome(
                Verdict.CRASH, f"the process ended with status {self.process.exitcode}"
            )
        # An error on a GPU may have spoilt its context.
        if outcome.verdict in (Verdict.CRASH, Verdict.HANG) or (
            outcome.verdict == Verdict.ERROR and self.engine.device != "cpu"
        ):
            self.stop()
            self.start()
        return outcome
