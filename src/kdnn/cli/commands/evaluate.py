import os
from typing import Annotated

from typer import Option

from kdnn.cli.console import format_table, print_lines
from kdnn.cli.options import MODEL_GROUPS, Flags, TrainArgument, add_flag_groups, create_argument


@add_flag_groups(*MODEL_GROUPS)
def run_evaluate(
    train: TrainArgument,
    test: Annotated[str | None, create_argument("[TEST]", "A table with the true values, to score on.")] = None,
    folds: Annotated[int, Option(metavar="N", min=2, help="The folds to score on, without TEST.")] = 10,
    report: Annotated[str | None, Option(metavar="FILE.html", help="Also write a page with figures.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
    *,
    flags: Flags,
) -> None:
    """Score the model on rows that it has not learned from.

    \b
    Examples:
      kdnn evaluate train.csv --target species
      kdnn evaluate train.csv test.csv --report report.html
    """
    import json

    from kdnn._tabular.io.writer import check_destination
    from kdnn._tabular.report import summary
    from kdnn._utils.optional_imports import require_extra
    from kdnn.cli.session import start_session

    with start_session(flags) as session:
        check_destination(report, [train, test], suffixes=(".html", ".htm"))
        if report:
            require_extra("plot", "matplotlib")
        from kdnn._tabular.model.evaluation import cross_validate, evaluate_on

        if test is None:
            schema, dataset = session.infer_schema(session.read_table(train))
            evaluation = cross_validate(schema, dataset, folds, session.create_model_options(), session.progress)
            session.messages += summary.describe_parameters(evaluation.model, includes_score=False)
        else:
            schema, dataset, test_set = session.read_datasets(train, test, has_target=True)
            evaluation = evaluate_on(session.fit_model(schema, dataset), test_set, session.progress)
        if report:
            from kdnn._tabular.report.html import write_report

            # A page gets shared, and must not reveal its author's directories.
            messages = session.messages
            for path in filter(None, [train, test]):
                messages = [message.replace(f"{path}: ", f"{os.path.basename(path)}: ") for message in messages]
            write_report(evaluation, messages, report)
        metrics = evaluation.compute_metrics()
        if as_json:
            print(json.dumps(metrics, indent=2))
            return
        print_lines(summary.describe_scores(metrics, flags.class_weight is not None))
        for rows in summary.create_score_tables(metrics).values():
            print_lines(["", *format_table(rows)])
