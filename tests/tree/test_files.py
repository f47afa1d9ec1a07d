import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import oracle

from kdnn import KDTree
from kdnn._utils import files

FIXTURES = Path(__file__).parents[1] / "fixtures"


class LabeledTree(KDTree):
    def __init__(self, data, label):
        super().__init__(data, leafsize=3, boxsize=2)
        self.label = label


def save_and_load(tree, directory):
    tree.save(directory / "tree")
    return type(tree).load(directory / "tree")


@pytest.mark.parametrize("n", [0, 1, 5000])
@pytest.mark.parametrize("method", ["file", "pickle", "copy", "deepcopy"])
def test_a_copy_is_equal_and_independent(rng, tmp_path, n, method):
    tree = LabeledTree(rng.random((n, 3), np.float32), "first")
    if n > 1:
        tree.remove([3, tree.insert([0, 0, 0])])
    duplicate = {
        "file": lambda: save_and_load(tree, tmp_path),
        "pickle": lambda: pickle.loads(pickle.dumps(tree)),
        "copy": lambda: copy.copy(tree),
        "deepcopy": lambda: copy.deepcopy(tree),
    }[method]()
    queries = rng.random((20, 3))
    oracle.assert_same(duplicate.query(queries, 4), tree.query(queries, 4))
    assert_array_equal(duplicate.data, tree.data)
    assert type(duplicate) is LabeledTree and duplicate.boxsize.tolist() == [2, 2, 2]
    assert method == "file" or (duplicate.label, duplicate.leafsize) == ("first", 3)
    assert duplicate.insert([1, 1, 1]) == tree.n
    assert len(duplicate) == len(tree) + 1


def test_the_tree_saved_in_format_1_opens():
    tree = KDTree.load(FIXTURES / "tree-v1.npz")
    points = np.arange(301)[:, None] * [7, 11] % [101, 103] / 4
    is_live = np.arange(301) % 10 != 3
    assert_array_equal(tree.data, np.where(is_live[:, None], points, np.nan))
    oracle.assert_same(tree.query(points, 3), oracle.query_nearest(points, points, 3, boxsize=(30, 0), mask=is_live))


def test_any_damage_is_ignored_or_names_the_file(rng, tmp_path):
    tree, path = KDTree(rng.random((20, 2))), tmp_path / "damaged.npz"
    tree.save(path)
    content, rejected_count = path.read_bytes(), 0
    flips = [content[:i] + bytes([content[i] ^ (1 << i % 8)]) + content[i + 1 :] for i in range(len(content))]
    for damaged in [*flips, *(content[:size] for size in range(0, len(content), 50)), b"%PDF-1.4"]:
        path.write_bytes(damaged)
        try:
            assert_array_equal(KDTree.load(path).data, tree.data)
        except ValueError as error:
            assert "damaged.npz" in str(error)
            rejected_count += 1
    assert rejected_count > len(content) / 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kdnn_tree_version": 2}, "newer"),
        ({"ids": np.zeros(40, int)}, "ids has a repeated value"),
        ({"next_id": 5}, "out of range"),
        ({"counts": np.uint8([17, 10, 13, 3])}, "counts contains 17"),
        ({"counts": np.uint8([16, 16, 16, 3])}, "counts adds up to"),
        ({"points": np.full((40, 2), np.nan)}, "finite"),
        ({"points": np.array([None])}, "pickle"),
    ],
)
def test_a_wrong_archive_names_the_cause(rng, tmp_path, change, cause):
    path = tmp_path / "tree.npz"
    KDTree(rng.random((40, 2))).save(path)
    np.savez(path, **{**np.load(path), **change})
    with pytest.raises(ValueError, match=f"tree.npz.*{cause}"):
        KDTree.load(path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("at_the_limit", ["SIG_IGN", "SIG_DFL"], ids=["disk full", "killed"])
def test_a_failed_save_leaves_the_earlier_file_and_no_other(tmp_path, at_the_limit):
    path = tmp_path / "tree.npz"
    KDTree([[1.0]]).save(path)
    program = f"""
import resource, signal, numpy, kdnn
tree = kdnn.KDTree(numpy.zeros((100_000, 1)))
signal.signal(signal.SIGXFSZ, signal.{at_the_limit})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
tree.save({str(path)!r})
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode < 0 if at_the_limit == "SIG_DFL" else "File too large" in result.stderr
    assert KDTree.load(path).data.tolist() == [[1]]
    assert os.listdir(tmp_path) == ["tree.npz"]


def test_without_unnamed_files_a_save_removes_what_a_killed_one_left(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_open_unnamed_file", lambda directory: None)
    stale_path, recent_path = tmp_path / ".kdnn-1.tmp", tmp_path / ".kdnn-2.tmp"
    stale_path.touch()
    recent_path.touch()
    os.utime(stale_path, (0, 0))
    KDTree([[1.0]]).save(tmp_path / "tree")
    assert sorted(os.listdir(tmp_path)) == [".kdnn-2.tmp", "tree"]


def test_a_save_keeps_the_permissions_of_the_earlier_file(tmp_path):
    (tmp_path / "tree").touch(0o600)
    KDTree([[1.0]]).save(tmp_path / "tree")
    assert (tmp_path / "tree").stat().st_mode & 0o777 == 0o600


def test_a_saved_tree_has_the_arrays_of_format_1(tmp_path):
    KDTree([[1.0]]).save(tmp_path / "tree.npz")
    assert set(np.load(tmp_path / "tree.npz")) == set(np.load(FIXTURES / "tree-v1.npz"))
