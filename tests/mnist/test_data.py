"""The training, validation and test splits of MNIST."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hpo_cli.core.errors import HpoError
from hpo_cli.mnist.data import load_split, prepare_dataset, resolve_split_sizes

pytestmark = pytest.mark.quick

SPLIT_NAMES = ("train", "val", "test")


def count_distinct_images(splits):
    return len({image.tobytes() for split in splits for image in split.images})


def test_sample_splits_are_stratified_and_disjoint():
    splits = [load_split(name) for name in SPLIT_NAMES]
    assert [np.bincount(split.labels).tolist() for split in splits] == [[350] * 10, [75] * 10, [75] * 10]
    assert count_distinct_images(splits) == 5000


@pytest.mark.parametrize(("train_size", "val_size"), [(4000, 250), (250, 4000)])
def test_resized_sample_splits_are_disjoint(train_size, val_size):
    assert count_distinct_images(load_split(name, "sample", None, train_size, val_size) for name in SPLIT_NAMES) == 5000


def test_default_size_adapts_to_explicit_size():
    assert resolve_split_sizes("full") == (55_000, 5_000)
    assert resolve_split_sizes("full", train_size=59_000) == (59_000, 1_000)
    assert resolve_split_sizes("sample", val_size=1_000) == (3_250, 1_000)


@pytest.mark.parametrize(
    ("dataset", "train_size", "val_size", "message_pattern"),
    [
        ("sample", 5000, 640, r"4,250 images.*data: full"),
        ("sample", 4250, None, "4,250 images"),
        ("full", 60_000, 1, "60,000 images"),
        ("sample", 0, None, "at least 1"),
        ("fashion", None, None, "sample or full"),
    ],
)
def test_invalid_dataset_or_size_is_rejected(dataset, train_size, val_size, message_pattern):
    with pytest.raises(HpoError, match=message_pattern):
        prepare_dataset(dataset, None, train_size, val_size)


def test_full_splits_are_disjoint_and_read_only(real_mnist):
    original_paths = sorted(real_mnist.rglob("*"))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(prepare_dataset, ["full"] * 2, [real_mnist] * 2))
    splits = {name: load_split(name, "full", real_mnist) for name in SPLIT_NAMES}
    assert [len(split.labels) for split in splits.values()] == [55_000, 5_000, 10_000]
    assert count_distinct_images(splits.values()) == 70_000
    assert splits["test"].labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert np.array_equal(load_split("train", "full", real_mnist, 5000, 640).images, splits["train"].images[:5000])
    assert sorted(real_mnist.rglob("*")) == original_paths
