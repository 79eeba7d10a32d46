"""Run a real stage in a process of its own, forked after the slow imports."""

import os
import signal
import socket
import sys
from importlib import import_module

from harness.training import loop


class Forked:
    def __init__(self, context, project, logs):
        self.context, self.project, self.logs = context, project, logs
        logs.mkdir(exist_ok=True)

    def run(self, stage="train", *, ranks=1, kill=None, first=None, **variables):
        """Each rank's exit code, and all that they printed.

        `kill` is a rank and a step. `first` is called in each process, before the stage.
        """
        processes = []
        team = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        team |= {"WORLD_SIZE": str(ranks), "TORCHELASTIC_RUN_ID": "test"}
        for rank in range(ranks):
            own = variables | (team | {"RANK": str(rank)} if ranks > 1 else {})
            step = kill[1] if kill and kill[0] == rank else None
            arguments = (stage, self.project, self.logs / str(rank), own, step, first)
            processes.append(self.context.Process(target=_stage, args=arguments, daemon=True))
            processes[-1].start()
        for process in processes:
            process.join(timeout=240)
        printed = "".join((self.logs / str(rank)).read_text() for rank in range(ranks))
        return [process.exitcode for process in processes], printed

    def harness(self, *arguments, first=None):
        """The command's exit code, its output and its log."""
        logs = self.logs / "out", self.logs / "err"
        given = (arguments, self.project, logs, first)
        process = self.context.Process(target=_command, args=given, daemon=True)
        process.start()
        process.join(timeout=240)
        return process.exitcode, *(log.read_text() for log in logs)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _command(arguments, project, logs, first):
    os.chdir(project)
    for number, log in enumerate(logs, start=1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    if first:
        first()
    sys.argv = ["harness", *map(str, arguments)]
    import_module("harness.cli").main()


def _stage(stage, project, log, variables, kill_at, first):
    os.chdir(project)
    os.environ.update(variables, DVC_STAGE=stage)
    sys.orig_argv = ["python", "-m", f"stages.{stage}"]
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    rate = loop.learning_rate

    def rate_or_death(number, config):
        if number == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return rate(number, config)

    loop.learning_rate = rate_or_death
    if first:
        first()
    # A stage under DVC has none of these, and its receipt would name them as unrecorded code.
    for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
        del sys.modules[name]
    import_module(f"harness.pipeline.{stage}").main()
