"""The built-in trainer: a small convolutional network on MNIST, which implements the trainer protocol."""

import ctypes
import functools
import math
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.sgd import sgd

from hpo_cli.mnist import data
from hpo_cli.mnist.cuda_graph import CudaGraphStep
from hpo_cli.mnist.model import Net
from hpo_cli.runtime.process_state import pending_warnings

DEFAULTS: Mapping[str, Any] = {
    "lr": 0.01,
    "momentum": 0.9,
    "dropout": 0.3,
    "weight_decay": 0.0,
    "batch_size": 64,
    "data": "sample",
    "data_dir": None,
    "train_size": None,
    "val_size": None,
    "precision": "auto",
}
CHECKPOINT_FILE = "checkpoint.pt"
EVAL_BATCH_SIZES = {"cpu": 64, "cuda": 1000}  # These fit the CPU's cache, and saturate a GPU.

_MISSING_KERNEL_MESSAGES = ("no kernel image", "invalid device function")
# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class MnistTrainer:
    """SGD with momentum on cross-entropy; a step is one batch. Absent params take their values from `DEFAULTS`.

    The constructor's `params` fix the dataset and the precision. The others are read by each call of
    `train`, and are not saved in checkpoints. All randomness comes from torch's global generator.
    """

    def __init__(self, params: Mapping[str, Any]) -> None:
        params = {**DEFAULTS, **params}
        _configure_process()
        self._device = _select_device()
        self._dataset_args = (params["data"], params["data_dir"], params["train_size"], params["val_size"])
        self.net = Net(_resolve_dtype(params["precision"], self._device)).to(self._device)
        self._velocities = [torch.zeros_like(weight) for weight in self.net.parameters()]
        self._remaining_indices = torch.empty(0, dtype=torch.long, device=self._device)
        self._train_step: Callable[[Tensor], None] | None = None
        self._train_step_params: Mapping[str, Any] = {}

    def train(self, params: Mapping[str, Any], steps: int) -> dict[str, float]:
        """Train on `steps` batches, and return the validation metrics. Both are non-finite after divergence."""
        params = {**DEFAULTS, **params}
        images, labels = _load_device_split("train", self._device, *self._dataset_args)
        # A captured CUDA graph holds its params as constants, so it is rebuilt when they change.
        if self._train_step is None or self._train_step_params != params:
            step = functools.partial(_run_sgd_step, self.net, self._velocities, params, images, labels)
            self._train_step = CudaGraphStep(step) if images.is_cuda else step
            self._train_step_params = params
        for _ in range(steps):
            self._train_step(self._sample_batch_indices(int(params["batch_size"]), len(labels)))
        return self._evaluate_split("val")

    def save(self, directory: Path) -> None:
        """Save the weights and the momentum buffers in `directory`."""
        torch.save({"net": self.net.state_dict(), "velocities": self._velocities}, directory / CHECKPOINT_FILE)

    def load(self, directory: Path) -> None:
        """Load the checkpoint in `directory`, from any device and precision, and start a new epoch."""
        checkpoint = torch.load(directory / CHECKPOINT_FILE, map_location=self._device, weights_only=True)
        self.net.load_state_dict(checkpoint["net"])
        for velocity, saved_velocity in zip(self._velocities, checkpoint["velocities"], strict=True):
            velocity.copy_(saved_velocity)
        self._remaining_indices = self._remaining_indices[:0]

    def test(self) -> dict[str, float]:
        """Return the metrics on the held-out test split."""
        return self._evaluate_split("test")

    def _sample_batch_indices(self, batch_size: int, train_size: int) -> Tensor:
        # Batches span epoch boundaries, because each new batch size makes oneDNN compile new kernels.
        while len(self._remaining_indices) < batch_size:
            epoch_indices = torch.randperm(train_size, device=self._device)
            self._remaining_indices = torch.cat([self._remaining_indices, epoch_indices])
        batch_indices = self._remaining_indices[:batch_size]
        self._remaining_indices = self._remaining_indices[batch_size:]
        return batch_indices

    @torch.no_grad()
    def _evaluate_split(self, split: data.Split) -> dict[str, float]:
        images, labels = _load_device_split(split, self._device, *self._dataset_args)
        batches = images.split(EVAL_BATCH_SIZES[self._device.type])  # type: ignore[no-untyped-call]
        logits = torch.cat([self.net(batch) for batch in batches])
        loss = F.cross_entropy(logits, labels).item()
        # argmax returns a class even for NaN logits, which would give a diverged network a finite accuracy.
        accuracy = int((logits.argmax(1) == labels).sum()) / len(labels) if math.isfinite(loss) else math.nan
        return {f"{split}_accuracy": accuracy, f"{split}_loss": loss}


def _run_sgd_step(
    net: Net, velocities: list[Tensor], params: Mapping[str, Any], images: Tensor, labels: Tensor, batch_indices: Tensor
) -> None:
    """Update `net` and its momentum buffers `velocities` in place, on the batch at `batch_indices`."""
    logits = net(images.index_select(0, batch_indices), params["dropout"])
    loss = F.cross_entropy(logits, labels.index_select(0, batch_indices))
    loss.backward()  # type: ignore[no-untyped-call]
    weights: list[Tensor] = list(net.parameters())
    with torch.no_grad():
        # The functional form of torch.optim.SGD. The class would import torch._dynamo, which takes over a second.
        sgd(
            weights,
            [weight.grad for weight in weights if weight.grad is not None],
            list(velocities) if params["momentum"] else [],
            lr=params["lr"],
            momentum=params["momentum"],
            weight_decay=params["weight_decay"],
            dampening=0.0,
            nesterov=False,
            maximize=False,
            fused=True,
        )
    for weight in weights:
        weight.grad = None


@functools.lru_cache(maxsize=6)
def _load_device_split(split: data.Split, device: torch.device, *dataset_args: Any) -> tuple[Tensor, Tensor]:
    """Load the images and labels of `split` onto `device`. All trainers in the process share them."""
    images, labels = data.load_split(split, *dataset_args)
    return torch.from_numpy(images).to(device), torch.from_numpy(labels).to(device, torch.long)


def _select_device() -> torch.device:
    """Return the GPU if a test kernel runs on it. torch reports even a GPU without kernels as available."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        if not any(message in str(error) for message in _MISSING_KERNEL_MESSAGES):
            raise
        pending_warnings.add(
            f"torch {torch.__version__} has no kernels for this GPU ({torch.cuda.get_device_name()}), so MNIST trains "
            "on the CPU. To use the GPU, install a build of torch that supports it."
        )
        return torch.device("cpu")
    return torch.device("cuda")


def _resolve_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        # Emulated bf16 is slower than fp32.
        if device.type == "cuda":
            has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            has_native_bf16 = (
                torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()  # type: ignore[no-untyped-call]
            )
        precision = "bf16" if has_native_bf16 else "fp32"
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]


@functools.cache
def _configure_process() -> None:
    """Set process-wide options for determinism, full fp32 precision and allocation speed."""
    torch.backends.cudnn.deterministic = True
    # By default, fp32 convolutions on a GPU round to TF32, which has 10 mantissa bits instead of 23.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns each step's activations to the kernel, and the next step faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
