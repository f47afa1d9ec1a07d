"""An evaluation as one self-contained page, which runs no script."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from html import escape
from typing import Any

import matplotlib
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kdnn._tabular.model.evaluation import Evaluation
from kdnn._tabular.report import summary
from kdnn._tabular.report.diagnostics import TwoFeatureModel, list_worst_rows
from kdnn._tabular.schema.column_roles import CLASSIFY
from kdnn._utils.files import FilePath, write_atomically
from kdnn._utils.text import escape_control_characters
from kdnn.plot import _models
from kdnn.plot._style import label_axes

_MAX_WEIGHT_BARS = 15
_DATA_NOTICE = "This page contains rows of the data, in its figures and its last table. Share it as you would the data."
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 54rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }}
h2 {{ margin-top: 2rem; font-size: 1.2rem }}
img {{ max-width: 100% }}
.table {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }}
th, td {{ padding: .2rem .7rem; border-bottom: 1px solid #ddd; text-align: right }}
th:first-child, td:first-child {{ text-align: left }}
</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""


def _render_element(name: str, text: object) -> str:
    return f"<{name}>{escape(escape_control_characters(str(text)))}</{name}>"


def _render_table(title: str, rows: list[list[str]]) -> str:
    lines = ("".join(_render_element("td" if index else "th", cell) for cell in row) for index, row in enumerate(rows))
    body = "</tr>\n<tr>".join(lines)
    return f'{_render_element("h2", title)}<div class="table"><table><tr>{body}</tr></table></div>'


def _render_figure(title: str, caption: str, draw: Callable[[Axes], Any]) -> str:
    figure, file = Figure((7.5, 4.6), layout="constrained"), io.BytesIO()
    # The browser renders the text with its fonts, so glyphs that matplotlib's fonts lack do not matter.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kdnn"}), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        draw(figure.subplots())
        figure.savefig(file, format="svg", metadata={"Date": None})
    image = f'<img alt="{title}" src="data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}">'
    return _render_element("h2", title) + _render_element("p", caption) + image


def _render_figures(evaluation: Evaluation, metrics: dict[str, Any]) -> Iterator[str]:
    model, parameters = evaluation.model, evaluation.model.parameters
    y_true, y_predicted = evaluation.test_set.targets, evaluation.predictions
    if weights := dict(summary.rank_features(model)[:_MAX_WEIGHT_BARS]):
        caption = "Each column's part of the learned distance. Of two columns that say the same, one may get it all."
        yield _render_figure("Which columns matter", caption, lambda ax: _models.draw_feature_weights(ax, weights))
    if model.schema.task != CLASSIFY:
        caption = "Rows on the line were predicted exactly."
        yield _render_figure(
            "Predicted against true", caption, lambda ax: _models.draw_predictions(ax, y_true, y_predicted)
        )
    elif metrics["confusion"]:
        caption = "Rows on the diagonal were predicted correctly."
        counts, labels = np.array(metrics["confusion"]), model.target.labels
        yield _render_figure("True against predicted", caption, lambda ax: _models.draw_confusion(ax, counts, labels))
    if parameters.score is not None:
        curves = {
            f"{name} weights": (parameters.ks, 1 - np.array(scores)) for name, scores in parameters.curves.items()
        }
        error = curves[f"{parameters.weights} weights"][1][parameters.ks.index(parameters.k)]
        name = f"1 − {summary.get_score_name(model.schema.task, bool(parameters.class_weight))}"
        caption = "Training rows were predicted from the others."
        yield _render_figure(
            "Error against k", caption, lambda ax: _models.draw_errors(ax, curves, parameters.k, error, name)
        )
    if view := TwoFeatureModel.try_create(model):
        yield _render_figure(
            "Decision regions",
            "What the same k predicts from the two numeric columns that say most about the target.",
            lambda ax: label_axes(_models.decision_regions(view, view.points, view.y_true, ax), view.names),
        )


def _format_frame(frame: pl.DataFrame) -> list[list[str]]:
    def format_cell(cell: Any, column: pl.Series) -> str:
        if not isinstance(cell, float):
            return str(cell)
        # A column of four-digit numbers is often years, which take no separator.
        text = "" if np.isnan(cell) else summary.format_number(cell, 5)
        return text if (np.abs(column.to_numpy()) >= 10_000).any() else text.replace(",", "")

    return [frame.columns, *(list(map(format_cell, row, frame)) for row in frame.rows())]


def write_report(evaluation: Evaluation, messages: list[str], path: FilePath) -> None:
    metrics, worst_rows = evaluation.compute_metrics(), list_worst_rows(evaluation)
    scores = summary.describe_scores(metrics, bool(evaluation.model.parameters.class_weight))
    items = "".join(_render_element("li", message) for message in dict.fromkeys(messages))
    parts = [
        *(_render_element("p", line) for line in (*scores, _DATA_NOTICE)),
        f"{_render_element('h2', 'What was decided')}<ul>{items}</ul>",
        *(_render_table(title, rows) for title, rows in summary.create_score_tables(metrics).items()),
        *_render_figures(evaluation, metrics),
        _render_table("The worst-predicted rows", _format_frame(worst_rows))
        if len(worst_rows)
        else _render_element("p", "No row was predicted wrongly."),
    ]
    title = escape(escape_control_characters(f"Predicting {metrics['target']} from its neighbors"))
    with write_atomically(path) as file:
        file.write(_PAGE.format(title=title, body="\n".join(parts)).encode(errors="backslashreplace"))
