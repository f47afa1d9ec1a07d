from typing import Annotated

from typer import Option

from kdnn.cli import options
from kdnn.cli.options import Flags, add_flag_groups, create_argument

_DEFAULT_K = 5


@add_flag_groups(options.OutputFlags, options.SearchFlags, options.MetricFlags, options.LabelFlags, options.TableFlags)
def run_neighbors(
    data: Annotated[str, create_argument("DATA", "The table to search in.")],
    queries: Annotated[
        str | None, create_argument("[QUERIES]", "The rows to search for. Default: those of DATA.")
    ] = None,
    radius: Annotated[float | None, Option(metavar="R", help="List all rows within this distance.")] = None,
    columns: Annotated[list[str] | None, Option(metavar="A,B", help="Default: all numeric columns.")] = None,
    *,
    flags: Flags,
) -> None:
    """List each row's nearest rows, five unless -k is given, in the data's own units.

    \b
    Examples:
      kdnn neighbors points.csv -k 3
      kdnn neighbors shops.csv homes.csv --radius 2.5 --metric haversine --id name
    """
    from kdnn._tabular.io.writer import check_destination
    from kdnn._tabular.report.summary import describe_columns
    from kdnn._tabular.schema.coordinates import align_geographic_columns, drop_incomplete_rows
    from kdnn._tabular.schema.inference import infer_search_schema
    from kdnn._tabular.schema.schema import apply_schema
    from kdnn.cli.session import start_session

    with start_session(flags) as session:
        if radius is not None and flags.k is not None:
            raise ValueError("-k and --radius exclude each other. Pass one of them.")
        if radius is not None and not radius >= 0:
            raise ValueError(f"--radius must be at least 0, not {radius}.")
        check_destination(flags.output, [data, queries])
        table, query_table = session.read_tables(data, queries)
        schema, dataset = infer_search_schema(table, session.column_options, columns or [], flags.metric == "haversine")
        session.messages += describe_columns(schema)
        dataset, query_set = drop_incomplete_rows(table, dataset, session.messages), None
        if query_table is not None:
            query_set = apply_schema(schema, align_geographic_columns(schema, query_table), session.messages)
            query_set = drop_incomplete_rows(query_table, query_set, session.messages)
        del table, query_table
        available_count = dataset.row_count - (query_set is None)
        if radius is None and (flags.k or 1) > available_count:
            raise ValueError(f"-k is {flags.k or 1}, but {data} has only {available_count:,} rows to offer. Lower it.")
        from kdnn._tabular.model.feature_space import FeatureSpace, MetricOptions
        from kdnn._tabular.report.frames import iterate_neighbor_frames

        metric_options = MetricOptions(flags.metric or "minkowski", flags.p or 2.0, flags.scale or "none")
        space, k = (
            FeatureSpace.fit(schema.features, dataset, metric_options),
            flags.k or min(_DEFAULT_K, available_count),
        )
        session.write_frames(
            iterate_neighbor_frames(space, dataset, query_set, k, radius, flags.workers, session.progress)
        )
