"""The MNIST trainer's datasets and their fixed splits, as numpy arrays. This never imports torch."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpo_cli.core.errors import HpoError
from hpo_cli.mnist import idx_files

SAMPLE_FILE = Path(__file__).with_name("sample.npz")

Split = Literal["train", "val", "test"]


class LabeledImages(NamedTuple):
    images: NDArray[np.uint8]  # (n, 28, 28)
    labels: NDArray[np.uint8]  # (n,)


class SplitSizes(NamedTuple):
    train: int
    val: int


# Each pair sums to the dataset's number of non-test images.
DEFAULT_SIZES = {"sample": SplitSizes(3_500, 750), "full": SplitSizes(55_000, 5_000)}


def resolve_split_sizes(data: str, train_size: int | None = None, val_size: int | None = None) -> SplitSizes:
    """Resolve `train_size` and `val_size` for the dataset `data`, without reading any file.

    An omitted size is its default, reduced if the other split leaves fewer images. Raises HpoError
    if the sizes do not fit the dataset.
    """
    if data not in DEFAULT_SIZES:
        raise HpoError(f"MNIST data must be sample or full, not {data!r}.")
    default_sizes = DEFAULT_SIZES[data]
    available_count = sum(default_sizes)
    if train_size is None:
        train_size = max(1, min(default_sizes.train, available_count - (val_size or 0)))
    if val_size is None:
        val_size = max(1, min(default_sizes.val, available_count - train_size))
    if min(train_size, val_size) < 1:
        raise HpoError(f"train_size and val_size must be at least 1, not {min(train_size, val_size)}.")
    if train_size + val_size > available_count:
        alternative = ", or set data: full" if data == "sample" else ""
        raise HpoError(
            f"data: {data} has {available_count:,} images for training and validation together, "
            f"too few for {train_size:,} and {val_size:,}. Lower train_size or val_size{alternative}."
        )
    return SplitSizes(train_size, val_size)


def prepare_dataset(
    data: str = "sample",
    data_dir: str | Path | None = None,
    train_size: int | None = None,
    val_size: int | None = None,
) -> None:
    """Validate the sizes, and download, decompress and verify any files, so that `load_split` works offline.

    Raises HpoError with instructions. It is safe to call from several processes concurrently.
    """
    resolve_split_sizes(data, train_size, val_size)
    if data == "full":
        idx_files.open_full_dataset(data_dir)


def load_split(
    split: Split,
    data: str = "sample",
    data_dir: str | Path | None = None,
    train_size: int | None = None,
    val_size: int | None = None,
) -> LabeledImages:
    """Load `split` of the dataset `data` deterministically, preparing the files if needed.

    The training split is a prefix of one fixed permutation and the validation split is a suffix, so
    they are disjoint and neither depends on the other's size.
    """
    sizes = resolve_split_sizes(data, train_size, val_size)
    available_count = sum(DEFAULT_SIZES[data])
    if data == "sample":
        with np.load(SAMPLE_FILE) as archive:
            images, labels = archive["images"], archive["labels"]
        permutation = np.arange(len(labels))  # The archive is already shuffled, with the test images last.
        test_indices = permutation[available_count:]
    else:
        train_images, train_labels, test_images, test_labels = idx_files.open_full_dataset(data_dir)
        images, labels = (test_images, test_labels) if split == "test" else (train_images, train_labels)
        # Unlike Generator, RandomState guarantees the same stream in every numpy version.
        permutation = np.random.RandomState(0).permutation(available_count)
        test_indices = np.arange(len(test_labels))
    indices_by_split = {
        "train": permutation[: sizes.train],
        "val": permutation[available_count - sizes.val : available_count],
        "test": test_indices,
    }
    indices = indices_by_split[split]
    return LabeledImages(images[indices], labels[indices])
