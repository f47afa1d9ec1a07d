import base64
import io
import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import font_manager, pyplot
from numpy.testing import assert_allclose, assert_array_equal

from kdnn import KDTree, plot, textbook
from kdnn.neighbors import KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressor
from kdnn.plot import _style as style

matplotlib.use("agg")
T = [(2, 3), (5, 4), (9, 6), (4, 7), (8, 1), (7, 2)]


@pytest.fixture
def ax():
    yield pyplot.subplots()[1]
    pyplot.close("all")


def test_the_partition_cuts_each_cell_at_its_point(ax):
    assert plot.partition(KDTree(T), ax=ax) is ax
    cuts = [np.ravel(cut).clip(1, 9).tolist() for cut in ax.collections[0].get_segments()]
    assert len(cuts) == 6 and [1.16, 4, 7, 4] in np.round(cuts, 2).tolist() and [2, 1, 2, 4] in cuts
    assert len(plot.partition(textbook.Tree(T)).figure.axes) == 2
    with pytest.raises(ValueError, match="2 coordinates"):
        plot.partition(textbook.Tree([(1, 2, 3)]))


def test_a_search_shows_its_last_circle_and_what_it_pruned(ax):
    plot.search(textbook.Tree(T), (3, 4.5), 1, ax=ax)
    drawn = {artist.get_label(): artist for artist in [*ax.lines, *ax.collections]}
    assert_allclose(np.hypot(*(drawn["last radius"].get_xydata() - (3, 4.5)).T), 1.8028, atol=1e-4)
    assert [path.vertices[:, 0].min() for path in drawn["pruned"].get_paths()] == [7]


def test_unit_balls_have_radius_one(ax):
    for p, line in zip((1, 2, np.inf), plot.unit_balls([1, 2, np.inf], ax=ax).lines, strict=True):
        assert_allclose(np.linalg.norm(line.get_xydata(), p, axis=1), 1)


def test_regions_curves_and_matrices_show_the_models_numbers(ax, rng):
    X = pd.DataFrame(rng.random((60, 2)), columns=["a", "b"])
    y = np.where(X["b"] > 0.5, "high", "low")
    image = plot.decision_regions(KNeighborsClassifier(1).fit(X, y), X, y, ax=ax).images[0].get_array()
    assert_allclose([image[-1, 0], image[0, 0]], matplotlib.colors.to_rgba_array(style.PALETTE[:2]))
    assert plot.decision_regions(KNeighborsRegressor().fit(X, X["a"]), X, X["a"]).get_xlabel() == "a"
    model = KNeighborsClassifierCV(range(1, 9), weights=["uniform"]).fit(X, y)
    assert_allclose(plot.error_curve(model).lines[0].get_ydata(), 1 - model.cv_results_["mean_test_score"])
    assert_array_equal(
        plot.confusion(list("aab"), list("acb")).images[0].get_array(), [[1, 0, 1], [0, 1, 0], [0, 0, 0]]
    )


@pytest.mark.skipif(not style._find_fallback_fonts(frozenset("是否"))[0], reason="needs a Chinese font")
def test_chinese_labels_have_glyphs(ax):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plot.confusion(["是", "否", r"$\x$"], ["是", "是", r"$\x$"], ax=ax).figure.savefig(io.BytesIO())
    assert [label.get_text() for label in ax.get_xticklabels()] == [r"$\x$", "否", "是"]


def test_a_missing_glyph_gets_a_warning_that_names_a_font(ax, monkeypatch):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    with pytest.warns(style.MissingFontWarning, match="Noto Sans CJK"):
        plot.confusion(["瓜"], ["瓜"])


def test_a_search_among_many_points_is_zoomed_and_colored(ax, rng):
    points = rng.random((300, 2))
    plot.search(textbook.Tree(points), (0.5, 0.5), 3, ax=ax, labels=list(np.where(points[:, 0] > 0.5, "_a", "b")))
    assert 0.1 < ax.get_xlim()[0] < 0.5 < ax.get_xlim()[1] < 0.9
    assert [text.get_text() for text in ax.get_legend().get_texts()][:2] == ["_a", "b"]
    ax.figure.draw_without_rendering()
    assert not ax.get_legend().get_window_extent().overlaps(ax.xaxis.label.get_window_extent())


def test_the_regression_report_shows_weights_and_plain_numbers(run_kdnn, rng):
    x = rng.random((200, 4))
    table = pd.DataFrame(x, columns=list("abcd")).assign(price=(1e6 * x[:, 2] + 1e5 * rng.random(200)).round())
    assert run_kdnn("evaluate a.csv --folds 2 --report r.html", a=table.to_csv(index=False)).status == 0
    page = Path("r.html").read_text(encoding="utf-8")
    assert re.search(r"RMSE \d\d,\d{3},", page) and "e+0" not in re.sub('base64,[^"]+', "", page)
    for text in "Which columns matter", "Predicted against true", "contains rows of the data", "weights: &#x27;c&#x27;":
        assert text in page


@pytest.fixture
def report(run_kdnn, rng):
    labels = ["<script>document.title='run'</script>", "<img src=x.png>", "好瓜"]
    rows = "".join(f"{rng.normal(n % 3):.4f},{rng.random():.4f},{labels[n % 3]}\n" for n in range(90))
    command = f"evaluate '{Path('a.csv').absolute()}' --report report.html --no-learning"
    assert run_kdnn(command, a="<b>x,y,</title>kind\n,0.5,好瓜\n" + rows).status == 0
    return Path("report.html").absolute()


def test_the_report_holds_its_figures_and_no_path(report):
    page = report.read_text(encoding="utf-8")
    figures = [base64.b64decode(each).decode() for each in re.findall(r'base64,([^"]+)"', page)]
    assert len(figures) == 3 and "好瓜" in figures[0] and "<script" not in page + "".join(figures)
    assert "a.csv" in page and str(report.parent) not in page and "worst-predicted" in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_chromium_shows_the_report_as_text_and_fetches_nothing(report, tmp_path):
    # Without its policy, so that the page must be safe by itself. The probe reports what the browser made of it.
    probe = """<script id=probe>onload = () => document.body.dataset.seen = [
        [...document.images].filter(image => image.naturalWidth).length, document.images.length,
        document.scripts.length, performance.getEntriesByType("resource").length,
        document.querySelectorAll("[href]:not([href^=data]), [src]:not([src^=data])").length,
        document.body.innerText.includes("<script>document.title"), document.title.includes("kind")]</script>"""
    page = re.sub("<meta http-equiv.*", "", report.read_text(encoding="utf-8"))
    report.write_text(page + probe, encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = ["chromium", *flags.split(), "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run([*command, "--dump-dom", report.as_uri()], capture_output=True, check=True, timeout=120)
    assert b'data-seen="3,3,1,0,0,true,true"' in done.stdout
