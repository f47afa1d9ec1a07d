from dataclasses import replace
from typing import Annotated, Literal

from typer import Option

from kdnn.cli import options
from kdnn.cli.console import format_table, print_lines
from kdnn.cli.options import Flags, TrainArgument, add_flag_groups, create_option

_MAX_LEVEL_COUNT, _MAX_STEP_COUNT = 6, 300


@add_flag_groups(options.TargetFlags, options.SearchFlags, options.TableFlags)
def run_explain(
    train: TrainArgument,
    point: Annotated[str, create_option(metavar="X,Y", help_text="A number for each numeric column.")],
    split: Annotated[
        Literal["cycle", "variance"], Option(help="Cycle the axes, or take the most spread out.")
    ] = "cycle",
    plot: Annotated[str | None, Option(metavar="FILE", help="Draw it in a .png, .svg or .pdf file.")] = None,
    metric: Annotated[
        Literal["minkowski", "euclidean", "manhattan", "chebyshev"] | None, create_option(help_text="A name for --p.")
    ] = None,
    *,
    flags: Flags,
) -> None:
    """Show the textbook k-d tree, each step of one search, and the vote.

    It works on the numeric columns, unscaled. Unless they are given, k is 1 and the weights are uniform.

    \b
    Example:
      kdnn explain points.csv --point 3,4.5 -k 3 --plot search.png
    """
    from kdnn._learning.embeddings import P_BY_METRIC
    from kdnn._tabular.io.writer import check_destination
    from kdnn._tabular.report.explanation import explain_point
    from kdnn._utils.optional_imports import require_extra
    from kdnn._utils.text import quote_text
    from kdnn.cli.session import start_session
    from kdnn.textbook import get_axis_name

    with start_session(replace(flags, metric=metric)) as session:
        check_destination(plot, [train], suffixes=(".png", ".svg", ".pdf"))
        if plot:
            require_extra("plot", "matplotlib")
        k, p = flags.k or 1, P_BY_METRIC.get(metric or "", flags.p or 2.0)
        model_options = session.create_model_options()
        model_options = replace(
            model_options, k=k, p=p, metric="minkowski", weights=flags.weights or "uniform", scale="none"
        )
        explanation = explain_point(
            session.read_table(train), session.column_options, model_options, point, split, session.messages
        )
        if plot:
            from kdnn._tabular.report.search_figure import save_search_figure

            session.messages += save_search_figure(explanation, k, p, plot)
        names, steps = explanation.names, explanation.steps
        axes = ", ".join(f"{get_axis_name(axis, len(names))} = {quote_text(name)}" for axis, name in enumerate(names))
        print_lines(
            [f"The tree, on {axes}:", *explanation.tree.to_text(_MAX_LEVEL_COUNT).splitlines(), "", "The search:"]
        )
        print_lines(f"{number:>3}. {step}" for number, step in enumerate(steps[:_MAX_STEP_COUNT], 1))
        print_lines([f"     and {len(steps) - _MAX_STEP_COUNT:,} more steps"] if len(steps) > _MAX_STEP_COUNT else [])
        print_lines(["", *format_table(explanation.neighbor_table), "", *explanation.conclusion])
