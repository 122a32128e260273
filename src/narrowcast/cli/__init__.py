"""The `narrowcast` command. Each subcommand imports what it needs when it runs, so that `--help` answers at once."""

import io
import sys
from typing import Annotated

import typer

import narrowcast
from narrowcast.cli.ablate import ablate
from narrowcast.cli.audit import audit
from narrowcast.cli.bench import bench
from narrowcast.cli.doctor import doctor
from narrowcast.cli.evidence import evidence
from narrowcast.cli.export import export
from narrowcast.cli.formats import formats
from narrowcast.cli.plan import plan
from narrowcast.cli.probe import probe
from narrowcast.cli.promote import promote
from narrowcast.cli.report import report
from narrowcast.cli.resolve import resolve
from narrowcast.cli.sample import sample
from narrowcast.cli.train import train
from narrowcast.cli.tune import tune
from narrowcast.errors import InputError, NarrowcastError
from narrowcast.messages import is_muted
from narrowcast.storage import to_json

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_RUNS, _DECISIONS = (train, resolve, audit, sample, export), (ablate, probe, tune, evidence, promote, report)
for command in (*_RUNS, *_DECISIONS, plan, formats, doctor, bench):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"narrowcast {narrowcast.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train transformers in narrow floating-point formats, chosen per body and per layer."""


def main(arguments: list[str] | None = None) -> None:
    """Exit status: 0 done, 1 a run or a check failed, 2 bad input."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that is not UTF-8 should not cost the result
    try:
        app(arguments, prog_name="narrowcast")
    except SystemExit as stop:
        if stop.code == 2 and "--json" in arguments:  # the parser's own refusals, which it has explained already
            print(to_json({"error": "The command line is not valid: standard error says why."}))
        raise
    except (NarrowcastError, OSError) as error:  # the latter for a path that the system will not even look up
        print(f"narrowcast: {error}", file=sys.stderr)
        if "--json" in arguments and not is_muted():
            print(to_json({"error": str(error)}))
        sys.exit(2 if isinstance(error, InputError | OSError) else 1)
