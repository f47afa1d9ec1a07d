"""Draw the figures of docs/how-it-works.md. Usage: python figures.py [OUTPUT_DIRECTORY]"""

import sys
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib import pyplot

from kdnn import plot, textbook
from kdnn.neighbors import KNeighborsClassifier, KNeighborsClassifierCV

SIX_POINTS = [(2, 3), (5, 4), (9, 6), (4, 7), (8, 1), (7, 2)]
LABELED_POINTS = np.column_stack(
    [
        [5, 6, 14, 16, 13, 13, 17, 18, 20, 23, 23, 23, 26, 30, 30, 34, 34, 37],
        [12, 21, 5, 10, 19, 32, 27, 24, 20, 14, 25, 31, 8, 17, 26, 8, 19, 28],
    ]
)
LABELS = [1, 0, 0, 0, 0, 1, 1, 1, 0, 1, 1, 1, 0, 1, 1, 0, 1, 1]


def main(output_directory: str = ".") -> None:
    def save_figure(name: str) -> None:
        pyplot.savefig(Path(output_directory, f"{name}.png"), dpi=85, bbox_inches="tight")
        pyplot.close()

    tree = textbook.Tree(SIX_POINTS)
    plot.partition(tree)
    save_figure("partition")
    plot.search(tree, (3, 4.5), k=1)
    save_figure("search")
    plot.unit_balls([1, 2, np.inf], ax=pyplot.subplots(figsize=(4.6, 3.4))[1])
    save_figure("unit-balls")
    for k, ax in zip((1, 2), pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")[1], strict=True):
        plot.decision_regions(
            KNeighborsClassifier(k).fit(LABELED_POINTS, LABELS), LABELED_POINTS, LABELS, ax=ax
        ).set_title(f"k = {k}")
    save_figure("regions")
    penguins = pl.read_csv(Path(__file__).with_name("penguins_train.csv"), null_values="NA").drop_nulls("bill_depth_mm")
    bills, species = penguins.select("bill_length_mm", "bill_depth_mm").to_numpy(), penguins["species"].to_numpy()
    model = KNeighborsClassifierCV(n_neighbors=range(1, 101)).fit((bills - bills.mean(0)) / bills.std(0), species)
    left, right = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")[1]
    plot.error_curve(model, ax=left)
    plot.confusion(species, model.predict(None), ax=right)
    save_figure("choosing-k")


if __name__ == "__main__":
    main(*sys.argv[1:])
