"""Find a path between round obstacles with a rapidly-exploring random tree. Usage: python rrt.py [IMAGE_PATH]"""

import sys

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from kdnn import KDTree

START, GOAL, STEP = np.array([0.05, 0.05]), np.array([0.95, 0.92]), 0.02
CENTERS = np.array([[0.3, 0.25], [0.5, 0.6], [0.78, 0.3], [0.18, 0.7], [0.8, 0.78]])
RADII = np.array([0.13, 0.16, 0.14, 0.11, 0.1])


def grow_tree(rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
    """Return the points, of which the last is within a step of the goal, and the id of each one's parent."""
    tree, parents, point = KDTree([START]), [0], START
    while np.linalg.norm(point - GOAL) > STEP:
        sample = rng.random(2)
        distance, nearest = tree.query(sample)
        origin = tree.points(nearest)
        candidate = origin + (sample - origin) * min(STEP / distance, 1)
        # A margin of half a step keeps the whole edge clear, not just its ends.
        if (np.linalg.norm(CENTERS - candidate, axis=1) > RADII + STEP / 2).all():
            point = candidate
            tree.insert(point)
            parents.append(nearest)
    return tree.points(tree.ids), parents


def main(image_path: str = "rrt.png") -> None:
    points, parents = grow_tree(np.random.default_rng(0))
    path = [len(points) - 1]
    while path[-1]:
        path.append(parents[path[-1]])
    figure = Figure((5, 5), layout="constrained")
    ax = figure.subplots()
    for center, radius in zip(CENTERS, RADII, strict=True):
        ax.add_patch(Circle(center, radius, color="#d9d9d9"))
    ax.add_collection(LineCollection(np.stack([points, points[parents]], axis=1), colors="#0072b2", linewidths=0.6))
    ax.plot(*points[path].T, color="#d55e00", linewidth=2, marker="o", markevery=[0, -1])
    ax.set(xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[], aspect="equal")
    figure.savefig(image_path, dpi=100)
    print(f"A path of {len(path) - 1} steps among {len(points):,} points, drawn in {image_path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
