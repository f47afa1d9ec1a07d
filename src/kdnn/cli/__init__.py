"""The command line."""

import gc
import sys
from typing import NoReturn

import typer

from kdnn import __version__
from kdnn.cli.commands import compile, evaluate, explain, fit, neighbors, predict
from kdnn.cli.errors import BAD_INPUT, handle_errors, report_error

_HELP_TEXT = """Predict from tables with exact k-nearest neighbors. Tables are CSV, Excel, Parquet, ARFF or NumPy files.

\b
Examples:
  kdnn predict train.csv test.csv -o predictions.csv
  kdnn evaluate train.csv --target species --report report.html
  kdnn neighbors shops.csv homes.csv -k 3 --metric haversine
"""
_COMMANDS = {
    "predict": predict.run_predict,
    "evaluate": evaluate.run_evaluate,
    "fit": fit.run_fit,
    "neighbors": neighbors.run_neighbors,
    "explain": explain.run_explain,
    "compile": compile.run_compile,
}


def _show_version_or_help(
    context: typer.Context, version: bool = typer.Option(False, "--version", help="Show the version.")
) -> None:
    if version or context.invoked_subcommand is None:
        print(f"kdnn {__version__}" if version else context.get_help())
        raise typer.Exit


def _create_app(command_name: str | None) -> typer.Typer:
    """Typer takes some milliseconds for each command, so only the one that is named is added."""
    app = typer.Typer(
        help=_HELP_TEXT,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
    )
    app.callback(invoke_without_command=True)(_show_version_or_help)
    for name, command in _COMMANDS.items():
        if command_name == name or command_name not in _COMMANDS:
            app.command(name)(handle_errors(command))
    return app


def main() -> NoReturn:
    # Imports create many objects and no garbage, and collecting at the default rate takes a tenth of a short run.
    gc.set_threshold(200_000)
    app = _create_app(next(iter(sys.argv[1:]), None))
    try:
        # On Windows, Typer would otherwise expand a column name such as len[m] as a file pattern.
        sys.exit(app(prog_name="kdnn", standalone_mode=False, windows_expand_args=False))
    except typer.TyperException as error:
        sys.exit(report_error(f"{error.format_message()} See --help.", BAD_INPUT))
    finally:
        gc.freeze()
