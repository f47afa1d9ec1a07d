"""The steps that commands share, from flags and paths to tables, models and files."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import polars as pl

from kdnn._tabular.io.reader import STANDARD_INPUT, read_table
from kdnn._tabular.io.table import InputError, ReadOptions, Table
from kdnn._tabular.io.writer import write_table
from kdnn._tabular.report.summary import describe_columns, describe_missing_values, describe_parameters
from kdnn._tabular.schema.column_roles import CLASSIFY, ColumnOptions
from kdnn._tabular.schema.coordinates import align_geographic_columns
from kdnn._tabular.schema.inference import infer_schema
from kdnn._tabular.schema.schema import Dataset, Schema, add_test_classes, apply_schema
from kdnn._utils.files import is_archive_of_kind
from kdnn._utils.text import format_count
from kdnn.cli.console import Console
from kdnn.cli.options import Flags, LearningFlags, MetricFlags, SearchFlags, TargetFlags

if TYPE_CHECKING:
    from kdnn._tabular.model.fitting import ModelOptions
    from kdnn._tabular.model.model import Model


def is_model_file(path: str) -> bool:
    return os.path.isfile(path) and is_archive_of_kind(path, "model")


class Session:
    """One run of a command. The search is imported only after the tables are read, so bad input fails sooner."""

    def __init__(self, flags: Flags) -> None:
        if flags.p is not None and not flags.p >= 1:
            raise InputError(f"--p must be at least 1, not {flags.p}.")
        if flags.p is not None and flags.metric not in (None, "minkowski"):
            raise InputError(
                f"--p belongs to the Minkowski distance, not to --metric {flags.metric}. Pass one of them."
            )
        if flags.id is not None and flags.no_id:
            raise InputError("--id and --no-id exclude each other. Pass one of them.")
        if (flags.latitude or flags.longitude) and flags.metric != "haversine":
            raise InputError("--latitude and --longitude need --metric haversine. Add it.")
        self.flags, self.console = flags, Console(flags.quiet)
        self.messages, self.progress = self.console.messages, self.console.update_progress
        self.column_options = ColumnOptions(
            target=flags.target,
            id=flags.id,
            has_no_id=flags.no_id,
            drop=tuple(flags.drop or ()),
            categorical=tuple(flags.categorical or ()),
            task=flags.task,
            is_case_sensitive=flags.case_sensitive,
            latitude=flags.latitude,
            longitude=flags.longitude,
        )

    def read_table(
        self, path: str, reference_header: tuple[str, ...] | None = None, model: Model | None = None
    ) -> Table:
        if is_model_file(path):
            raise InputError(f"{path} is a saved model, but a table is needed here.")
        flags, missing_codes = self.flags, model and model.schema.missing_codes
        if flags.missing:
            missing_codes = tuple(code.strip() for codes in flags.missing for code in codes.split(",") if code.strip())
        has_text_ids = flags.id is not None or (model is not None and model.dataset.ids.dtype == pl.String)
        options = ReadOptions(
            separator=flags.sep,
            encoding=flags.encoding,
            sheet=flags.sheet,
            has_header=flags.header,
            decimal=flags.decimal,
            dates=flags.dates,
            first_year=flags.first_year or (model.schema.first_year if model else None),
            missing_codes=missing_codes,  # type: ignore[arg-type]
            keeps_text=has_text_ids or flags.task == CLASSIFY or bool(flags.categorical),
            reference_header=reference_header,
        )
        table = read_table(path, options)
        self.messages += table.messages
        return table

    def read_tables(self, first_path: str, second_path: str | None) -> tuple[Table, Table | None]:
        if first_path == second_path == STANDARD_INPUT:
            raise InputError("Only one table can come from standard input. Name a file for the other.")
        table = self.read_table(first_path)
        header = tuple(table.columns) if table.has_header else ()
        return table, None if second_path is None else self.read_table(second_path, header)

    def infer_schema(self, train: Table, test: Table | None = None) -> tuple[Schema, Dataset]:
        messages: list[str] = []
        schema, dataset = infer_schema(train, test, self.column_options, messages, self.flags.metric == "haversine")
        self.messages += [*describe_columns(schema), *messages, *describe_missing_values(schema, dataset, train.source)]
        return schema, dataset

    def apply_schema(self, schema: Schema, test: Table, has_target: bool = False) -> Dataset:
        dataset = apply_schema(schema, align_geographic_columns(schema, test), self.messages, has_target)
        self.messages += describe_missing_values(schema, dataset, test.source)
        return dataset

    def read_datasets(
        self, train_path: str, test_path: str, has_target: bool = False
    ) -> tuple[Schema, Dataset, Dataset]:
        train, test = self.read_tables(train_path, test_path)
        assert test is not None
        schema, training_set = self.infer_schema(train, test)
        schema = add_test_classes(schema, test) if has_target else schema
        return schema, training_set, self.apply_schema(schema, test, has_target)

    def create_model_options(self) -> ModelOptions:
        from kdnn._tabular.model.fitting import ModelOptions

        flags = self.flags
        return ModelOptions(
            k=flags.k,
            weights=flags.weights,
            metric=flags.metric or "minkowski",
            p=flags.p,
            scale=flags.scale,
            class_weight=flags.class_weight,
            is_learning_enabled=not flags.no_learning,
            workers=flags.workers,
        )

    def fit_model(self, schema: Schema, dataset: Dataset) -> Model:
        from kdnn._tabular.model.fitting import fit_model

        model = fit_model(schema, dataset, self.create_model_options(), self.progress)
        self.messages += describe_parameters(model)
        return model

    def load_model(self, path: str) -> Model:
        from kdnn._tabular.model.serialization import load_model

        fixed_flags = self.flags.list_given(TargetFlags, SearchFlags, MetricFlags, LearningFlags)
        fixed_flags += [flag for flag in self.flags.list_given(Flags) if flag in ("--id", "--no-id", "--drop")]
        if fixed_flags:
            raise InputError(f"{fixed_flags[0]} was fixed when {path} was fitted. Leave it out, or fit again.")
        model = load_model(path, self.flags.workers)
        self.messages += [*describe_columns(model.schema), *describe_parameters(model)]
        return model

    def write_frames(self, frames: Iterable[pl.DataFrame]) -> None:
        # A progress bar would overwrite rows that go to the terminal.
        self.console.shows_progress &= self.flags.output is not None or not sys.stdout.isatty()
        if escaped_count := write_table(frames, self.flags.output, not self.flags.no_escape):
            cells = format_count(escaped_count, "cell")
            self.messages.append(
                f"put an apostrophe before {cells} that a spreadsheet would run as a formula; see --no-escape"
            )


@contextlib.contextmanager
def start_session(flags: Flags) -> Iterator[Session]:
    session = Session(flags)
    with session.console.defer_messages():
        yield session
