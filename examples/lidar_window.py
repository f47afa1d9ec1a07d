"""Keep a map of the last sweeps of a moving scanner, and measure each new sweep against it."""

from collections import deque

import numpy as np

from kdnn import KDTree

WINDOW_LENGTH, POINTS_PER_SWEEP = 10, 20_000


def simulate_sweep(position: float, rng: np.random.Generator) -> np.ndarray:
    """Return rolling ground within 20 m of the scanner, with 1 cm of noise."""
    angle, distance = rng.uniform(0, 2 * np.pi, POINTS_PER_SWEEP), rng.uniform(2, 20, POINTS_PER_SWEEP)
    x, y = position + distance * np.cos(angle), distance * np.sin(angle)
    z = np.sin(x / 7) * np.cos(y / 5) + rng.normal(0, 0.01, POINTS_PER_SWEEP)
    return np.column_stack([x, y, z]).astype(np.float32)


def main() -> None:
    rng = np.random.default_rng(0)
    tree = KDTree(simulate_sweep(0, rng))
    window = deque([tree.ids])
    for step in range(1, 41):
        sweep = simulate_sweep(0.5 * step, rng)
        distances, ids = tree.query(sweep, k=5)
        offsets = sweep[:, 2] - tree.points(ids)[:, :, 2].mean(axis=1)
        window.append(tree.insert(sweep))
        if len(window) > WINDOW_LENGTH:
            tree.remove(window.popleft())
        if step % 10 == 0:
            spacing, offset = 100 * np.median(distances[:, 0]), 100 * np.median(np.abs(offsets))
            print(f"sweep {step}: {len(tree):,} points, nearest at {spacing:.1f} cm, {offset:.1f} cm off the ground")


if __name__ == "__main__":
    main()
