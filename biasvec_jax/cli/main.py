"""The entry point: runs the command, and turns errors into a message and an exit status."""

import importlib
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from absl import flags as absl_flags

from biasvec_jax import tuning
from biasvec_jax.cli import flags, outputs
from biasvec_jax.errors import BiasVecError, Interrupted, explain, unknown
from biasvec_jax.runtime import signals
from biasvec_jax.settings import Execution

COMMANDS = "demo debias audit fetch train vector combine apply eval inspect glue corpus run status report".split()

log = logging.getLogger("biasvec_jax")


def main() -> NoReturn:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Batch jobs can run in a locale that has no λ.
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    with signals.interrupting():
        sys.exit(execute(sys.argv[1:]))


def execute(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns its exit status."""
    try:
        return _dispatch(arguments) or 0
    except Interrupted as stop:
        log.error("Stopped by %s. Run the same command again to carry on.", signal.Signals(stop.signal).name)
        return 128 + stop.signal
    except BrokenPipeError:  # For example, the output is piped into `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        message = str(error) if isinstance(error, absl_flags.Error) else explain(error)
        if not message:
            raise
        log.error("%s", message)
        return 1


def _dispatch(arguments: Sequence[str]) -> int | None:
    commands = {name: importlib.import_module(f"biasvec_jax.cli.{name}") for name in COMMANDS}
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        lines = [f"  {name:9}{str(command.__doc__).splitlines()[0]}" for name, command in commands.items()]
        print("Usage: biasvec COMMAND [flags]\n", *lines, "\n`biasvec COMMAND --help` lists its flags.", sep="\n")
        return None
    name, *rest = arguments
    if name not in commands:
        raise unknown("command", name, COMMANDS)
    command = commands[name]
    if {"-h", "--help"} & set(rest):
        usage = flags.usage(command.Options, [argument for argument in rest if argument not in ("-h", "--help")])
        print(f"Usage: biasvec {name} [flags]", str(command.__doc__).strip(), usage, sep="\n\n")
        return None
    try:
        options = flags.parse(command.Options, rest)
    except absl_flags.UnrecognizedFlagError as error:
        hint = f"`biasvec {name} --help` lists the flags of {name}."
        if any(re.match(r"--?(methods|metrics)=.*:", argument) for argument in rest):
            hint += " In your own class, a field has a flag only if it is annotated, as in `share: float = 0.1`."
        raise BiasVecError(f"{str(error).rstrip('.')}. {hint}") from error
    outputs.require_apart_from_inputs(options, rest)
    with tuning.using(getattr(options, "execution", Execution())):
        return command.run(options)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        return level + record.getMessage()
