"""Observes whether a torch script returns to an earlier model, which its learning curve cannot show.

That is so if it restores or saves weights of which it took a copy earlier in the training. A few elements of one
small parameter of the latest optimizer stand for the model.
"""

from __future__ import annotations

import sys

from .import_hooks import call_after_import
from .observers import observe_calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

EARLIER_WEIGHTS_RECORD = "earlier weights"

_MAX_NESTING_DEPTH = 3
_SAMPLE_SIZE = 16


def install_saved_weights_patches(write_record: Callable[[str, str, str], None]) -> None:
    """Patch torch once it is imported. `write_record` appends to the current trial's trace."""
    call_after_import("torch", _SavedWeightsObserver(write_record).patch_torch)


class _SavedWeightsObserver:
    def __init__(self, write_record: Callable[[str, str, str], None]) -> None:
        self._write_record = write_record
        self._parameter: Any = None
        self._untrained_sample: Any = None
        self._copied_samples: set[tuple[float, ...]] = set()
        """The parameter's value each time that the script may have copied or saved it."""
        self._sample_before_load: Any = None

    def patch_torch(self, torch: Any) -> None:
        observe_calls(torch.optim.Optimizer, "add_param_group", after=self._select_parameter)
        observe_calls(torch.nn.Module, "_save_to_state_dict", before=self._record_state_dict)
        observe_calls(torch.nn.Parameter, "__deepcopy__", before=self._record_copy)
        observe_calls(torch.nn.Module, "load_state_dict", before=self._begin_load, after=self._check_load)
        observe_calls(torch.serialization, "save", before=self._check_save)
        torch.save = torch.serialization.save

    def _select_parameter(self, _: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        parameter_class = sys.modules["torch"].nn.Parameter  # Reading a sharded subclass would need every rank.
        parameters = [
            parameter
            for parameter in optimizer.param_groups[-1]["params"]
            if type(parameter) is parameter_class and parameter.requires_grad
        ]
        if parameters:
            self._parameter = min(parameters, key=lambda parameter: parameter.numel())
            self._untrained_sample = _read_sample(self._parameter)
            self._copied_samples = set()

    def _record_state_dict(self, module: Any, *args: Any, **kwargs: Any) -> None:
        for parameter in module._parameters.values():
            self._record_copy(parameter)

    def _record_copy(self, parameter: Any, *args: Any) -> None:
        if parameter is not None and parameter is self._parameter:
            self._copied_samples.add(_read_sample(parameter))

    def _begin_load(self, *args: Any, **kwargs: Any) -> None:
        if self._parameter is not None:
            self._sample_before_load = _read_sample(self._parameter)

    def _check_load(self, *args: Any, **kwargs: Any) -> None:
        if self._parameter is None:
            return
        if self._sample_before_load == self._untrained_sample:  # These are pretrained weights.
            self._untrained_sample = _read_sample(self._parameter)
        else:
            self._check_sample(_read_sample(self._parameter), self._sample_before_load)

    def _check_save(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        """`obj` has its name in `torch.save`, since a script may pass it by keyword."""
        if self._parameter is None:
            return
        current_sample = _read_sample(self._parameter)
        self._copied_samples.add(current_sample)
        samples = [
            _read_sample(tensor)
            for tensor in _iter_tensors(obj, _MAX_NESTING_DEPTH)
            if tensor.shape == self._parameter.shape
        ]
        for sample in samples:
            self._check_sample(sample, current_sample)

    def _check_sample(self, sample: tuple[float, ...], current_sample: tuple[float, ...]) -> None:
        if sample in self._copied_samples and sample not in (current_sample, self._untrained_sample):
            self._write_record(EARLIER_WEIGHTS_RECORD, "", "")


def _read_sample(tensor: Any) -> tuple[float, ...]:
    return tuple(tensor.detach().reshape(-1)[:_SAMPLE_SIZE].tolist())


def _iter_tensors(value: Any, depth: int) -> Iterator[Any]:
    """Yield the dense tensors in `value`, within `depth` levels of containers."""
    torch = sys.modules["torch"]
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
        yield value
    elif isinstance(value, torch.nn.Module):
        value = list(value.parameters())
    elif isinstance(value, dict):
        value = list(value.values())
    if depth > 0 and isinstance(value, (list, tuple)):
        for item in value:
            yield from _iter_tensors(item, depth - 1)
