"""The groups of flags that commands share. A command's help lists only the groups that it takes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from typer import Argument, Option


def create_option(*names: str, metavar: str | None = None, help_text: str, **options: Any) -> Any:
    return Option(*names, metavar=metavar, help=help_text, show_default=False, **options)


def create_argument(name: str, help_text: str) -> Any:
    return Argument(metavar=name, help=help_text, show_default=False)


def _create_column_option(help_text: str) -> Any:
    return create_option(metavar="COL", help_text=help_text)


TrainArgument = Annotated[str, create_argument("TRAIN", "The table to learn from, or - for standard input.")]


@dataclass(frozen=True)
class TableFlags:
    id: Annotated[str | None, _create_column_option("The column that names the rows in the output.")] = None
    no_id: Annotated[bool, create_option("--no-id", help_text="No column is an id; number the rows.")] = False
    drop: Annotated[list[str] | None, _create_column_option("Ignore a column. Repeat it, or join with commas.")] = None
    missing: Annotated[
        list[str] | None,
        create_option(metavar="CODES", help_text="What means missing, besides an empty cell: such as -200,n.d. or ''."),
    ] = None
    sep: Annotated[str | None, create_option(metavar="CHAR", help_text="The separator: a character, tab or space.")] = (
        None
    )
    encoding: Annotated[str | None, create_option(metavar="NAME", help_text="Such as utf-8, cp1252 or gbk.")] = None
    sheet: Annotated[str | None, create_option(metavar="NAME", help_text="A workbook's sheet, by name or from 1.")] = (
        None
    )
    header: Annotated[
        bool | None, create_option("--header/--no-header", help_text="Whether the first row names the columns.")
    ] = None
    decimal: Annotated[Literal["point", "comma"] | None, create_option(help_text="The decimal mark.")] = None
    dates: Annotated[
        Literal["day-first", "month-first", "year-first"] | None, create_option(help_text="How to read 03/04/05.")
    ] = None
    first_year: Annotated[
        int | None,
        create_option(metavar="YEAR", help_text="The earliest that a two-digit year can be.", min=1000, max=9899),
    ] = None
    workers: Annotated[int | None, create_option(metavar="N", help_text="Threads. Default: every core.", min=1)] = None
    quiet: Annotated[bool, create_option("--quiet", "-q", help_text="Print no summary or progress.")] = False


@dataclass(frozen=True)
class TargetFlags:
    target: Annotated[
        str | None, _create_column_option("The column to predict. Default: the one TEST lacks, or the last.")
    ] = None
    task: Annotated[Literal["classify", "regress"] | None, create_option(help_text="Default: by the target.")] = None
    categorical: Annotated[list[str] | None, _create_column_option("Treat a column's values as categories.")] = None
    case_sensitive: Annotated[
        bool | None,
        create_option("--case-sensitive/--ignore-case", help_text="Whether AABB and aabb are two categories."),
    ] = None
    weights: Annotated[
        Literal["uniform", "distance", "gaussian", "triangular", "epanechnikov"] | None,
        create_option(help_text="How much each neighbor counts."),
    ] = None
    class_weight: Annotated[
        Literal["balanced"] | None, create_option(help_text="Give a rare class as much weight as a frequent one.")
    ] = None


@dataclass(frozen=True)
class LabelFlags:
    """For a search, which predicts nothing."""

    target: Annotated[str | None, _create_column_option("A column of labels, which is not a coordinate.")] = None


@dataclass(frozen=True)
class SearchFlags:
    k: Annotated[int | None, create_option("-k", metavar="N", help_text="The number of neighbors.", min=1)] = None
    p: Annotated[
        float | None, create_option("--p", metavar="P", help_text="The Minkowski distance, from 1 to inf.")
    ] = None


@dataclass(frozen=True)
class MetricFlags:
    metric: Annotated[
        Literal["minkowski", "euclidean", "manhattan", "chebyshev", "cosine", "mahalanobis", "haversine"] | None,
        create_option(help_text="haversine takes latitude and longitude in degrees, and gives kilometers."),
    ] = None
    scale: Annotated[
        Literal["standard", "minmax", "robust", "none"] | None, create_option(help_text="How to scale numbers.")
    ] = None
    latitude: Annotated[str | None, _create_column_option("For haversine, if the names do not show it.")] = None
    longitude: Annotated[str | None, _create_column_option("For haversine, if the names do not show it.")] = None


@dataclass(frozen=True)
class LearningFlags:
    no_learning: Annotated[
        bool, create_option("--no-learning", help_text="Learn no feature weights: every column counts equally.")
    ] = False


@dataclass(frozen=True)
class OutputFlags:
    output: Annotated[
        str | None,
        create_option(
            "--output",
            "-o",
            metavar="FILE",
            help_text="A .csv, .tsv, .parquet or .xlsx file. Default: standard output.",
        ),
    ] = None
    no_escape: Annotated[
        bool, create_option("--no-escape", help_text="Write text such as +ve or =A1 without a leading apostrophe.")
    ] = False


@dataclass(frozen=True)
class Flags(OutputFlags, LearningFlags, MetricFlags, SearchFlags, TargetFlags, TableFlags):
    """All flags. Those that a command does not take keep their defaults."""

    def list_given(self, *groups: type) -> list[str]:
        """Return the flags of some groups that the user passed, as they are typed."""
        names = [field.name for group in groups for field in dataclasses.fields(group)]
        names = [name for name in names if getattr(self, name) not in (getattr(Flags, name), [])]
        return ["-k" if name == "k" else f"--{name.replace('_', '-')}" for name in names]


MODEL_GROUPS = (TargetFlags, SearchFlags, MetricFlags, LearningFlags, TableFlags)


def add_flag_groups(*groups: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Present the fields of `groups` to Typer as parameters, and pass them to the command as `flags`."""

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        parameters = {name: each for name, each in inspect.signature(command).parameters.items() if name != "flags"}
        shared = {name: each for group in groups for name, each in inspect.signature(group).parameters.items()}

        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            flags = Flags(**{name: arguments.pop(name) for name in shared})
            command(flags=flags, **arguments)

        vars(run_command)["__signature__"] = inspect.Signature([*parameters.values(), *shared.values()])
        run_command.__annotations__ = {name: each.annotation for name, each in (parameters | shared).items()}
        return run_command

    return decorate_command
