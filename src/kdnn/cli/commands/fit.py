from typing import Annotated

from kdnn.cli.options import MODEL_GROUPS, Flags, TrainArgument, add_flag_groups, create_option


@add_flag_groups(*MODEL_GROUPS)
def run_fit(
    train: TrainArgument,
    path: Annotated[str, create_option("--output", "-o", metavar="MODEL", help_text="The file to write.")],
    *,
    flags: Flags,
) -> None:
    """Learn from TRAIN once, and save a model for predict. The model holds the training rows.

    \b
    Example:
      kdnn fit train.csv --target species -o model.kdnn
    """
    from kdnn._tabular.io.writer import check_destination
    from kdnn.cli.session import start_session

    with start_session(flags) as session:
        check_destination(path, [train], suffixes=())
        model = session.fit_model(*session.infer_schema(session.read_table(train)))
        from kdnn._tabular.model.serialization import save_model

        save_model(model, path)
