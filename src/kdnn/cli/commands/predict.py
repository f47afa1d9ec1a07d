from typing import Annotated

from typer import Option

from kdnn.cli import options
from kdnn.cli.options import Flags, add_flag_groups, create_argument


@add_flag_groups(options.OutputFlags, *options.MODEL_GROUPS)
def run_predict(
    train: Annotated[str, create_argument("TRAIN|MODEL", "The table to learn from, or a model saved by fit.")],
    test: Annotated[str, create_argument("TEST", "The table to predict for, or - for standard input.")],
    probabilities: Annotated[bool, Option("--probabilities", help="Add each class's fraction of the vote.")] = False,
    neighbors: Annotated[bool, Option("--neighbors", help="Add each neighbor's id, distance and label.")] = False,
    *,
    flags: Flags,
) -> None:
    """Predict a class or a number for each row of TEST.

    Unless flags fix them, the weight of each column, p, k and the weighting are chosen by validation.

    \b
    Examples:
      kdnn predict train.csv test.csv
      kdnn predict houses.xlsx new.xlsx --target price -o prices.xlsx
      kdnn predict model.kdnn test.csv --probabilities
    """
    from kdnn._tabular.io.writer import check_destination
    from kdnn._tabular.schema.column_roles import CLASSIFY
    from kdnn.cli.session import is_model_file, start_session

    with start_session(flags) as session:
        check_destination(flags.output, [train, test])
        if is_model_file(train):
            model = session.load_model(train)
            test_set = session.apply_schema(model.schema, session.read_table(test, model.schema.header, model))
        else:
            schema, training_set, test_set = session.read_datasets(train, test)
            model = session.fit_model(schema, training_set)
        if probabilities and model.schema.task != CLASSIFY:
            raise ValueError(
                "--probabilities needs classes, but the target is a number. Pass --task classify if it is not."
            )
        from kdnn._tabular.report.frames import iterate_prediction_frames

        session.write_frames(iterate_prediction_frames(model, test_set, probabilities, neighbors, session.progress))
