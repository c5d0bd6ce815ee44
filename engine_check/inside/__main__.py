"""`python -m engine_check.inside MODULE`: answers one question for each line of JSON on standard input.

The engine is imported once. Each question gets a fork, since a start leaves global state behind.
"""

import argparse
import gc
import importlib
import json
import os
import signal
import sys
import warnings
from contextlib import suppress
from dataclasses import asdict
from types import ModuleType
from typing import NoReturn

from engine_check.inside import helpers, machine, stand_ins
from engine_check.inside.stages import Stopped, stage
from engine_check.messages import Answer, Demand, Device, Question

PATIENCE_S = 240  # for an import or a start; a loop over a stand-in's attributes may never end


def read_question(line: str) -> Question:
    fields = json.loads(line)
    device = fields["device"] | {"capability": tuple(fields["device"]["capability"])}
    demand = Demand(**fields["demand"]) if fields["demand"] else None
    return Question(**fields | {"device": Device(**device), "demand": demand})


def import_engine(name: str, device: Device) -> ModuleType:
    signal.alarm(PATIENCE_S)
    warnings.simplefilter("ignore")
    stand_ins.install()
    helpers.install()
    machine.plug_in(device)
    machine.stand_in_for_compiled_ops()
    sys.modules["deep_ep"] = importlib.import_module("engine_check.inside.deep_ep")
    engine = importlib.import_module(f"engine_check.inside.{name}")
    argparse.ArgumentParser.error = _raise_usage_error  # type: ignore[method-assign]
    gc.freeze()
    signal.alarm(0)
    return engine


def _raise_usage_error(self: argparse.ArgumentParser, message: str) -> NoReturn:
    raise ValueError(message)


def answer_in_a_fork(engine: ModuleType, question: Question) -> str:
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            signal.alarm(PATIENCE_S)
            answer = Answer()
            os.environ.update(question.env)
            machine.plug_in(question.device)
            with suppress(Stopped), stage(answer, "start"):
                engine.start(question, answer)
            with os.fdopen(writer, "w") as pipe:
                json.dump(asdict(answer), pipe, default=str)
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        text = pipe.read()
    _, status = os.waitpid(child, 0)
    return text or json.dumps(asdict(Answer(failures=[f"start: the process died with status {status}"])))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the engines print
    gc.disable()
    machine.unplug_network()
    engine = None
    for line in sys.stdin:
        question = read_question(line)
        engine = engine or import_engine(sys.argv[1], question.device)
        print(answer_in_a_fork(engine, question), file=answers, flush=True)
    os._exit(0)


main()
