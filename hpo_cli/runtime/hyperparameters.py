"""Makes a PBT mutation take effect after a torch optimizer or scheduler has loaded its state.

The *baseline* of a parameter group or a scheduler is what the script constructed it with. Where this process's baseline
differs from that of the process that saved the checkpoint, the loaded value is rebased: a constant is replaced, and a
learning rate is scaled, so that the script's own warm-up and decay still apply. No option names are involved.
"""

from __future__ import annotations

import gc
import math

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Values = dict[str, float]
    """The numbers of a parameter group or a scheduler. The items of a sequence have keys such as `betas.0`."""

_SCHEDULER_BASE_NAMES = ("lr", "learning_rate", "base_value")


def read_values(mapping: dict[str, Any]) -> Values:
    """Return the numbers in `mapping`, which is a parameter group or an object's attributes."""
    values = {}
    for name, value in mapping.items():
        if name == "params" or not isinstance(name, str):
            continue
        is_sequence = isinstance(value, (list, tuple))
        for index, item in enumerate(value if is_sequence else [value]):
            if isinstance(item, (int, float)) or getattr(item, "shape", None) == ():
                values[f"{name}.{index}" if is_sequence else name] = float(item)
    return values


def write_value(mapping: dict[str, Any], key: str, value: float) -> None:
    """Set the number at `key` in `mapping`. A tensor is updated in place, since a compiled step may refer to it."""
    name, _, index = key.partition(".")
    current = mapping[name][int(index)] if index else mapping[name]
    new_value: Any = bool(value) if isinstance(current, bool) else value
    if hasattr(current, "fill_"):
        current.fill_(value)
    elif index:
        items = list(mapping[name])
        items[int(index)] = new_value
        mapping[name] = tuple(items) if isinstance(mapping[name], tuple) else items
    else:
        mapping[name] = new_value


def is_learning_rate(key: str) -> bool:
    return key == "lr" or key.endswith("_lr")


def is_same_number(first: float, second: float) -> bool:
    """Return whether two values are equal to the precision of a 32-bit tensor."""
    return math.isclose(first, second, rel_tol=1e-6)


def get_base_rates(old_baseline: Values, new_baseline: Values) -> tuple[float, float]:
    """Return a group's old and new base learning rate. `OneCycleLR` ignores the rate of the optimizer's constructor."""
    key = "initial_lr" if "initial_lr" in old_baseline and "initial_lr" in new_baseline else "lr"
    return old_baseline.get(key, 0.0), new_baseline.get(key, 0.0)


class OptimizerState:
    """What has been observed of `optimizer`. `parent` is the previous interval's record, after a mutation."""

    def __init__(self, optimizer: Any, parent: dict[str, Any] | None) -> None:
        self.optimizer = optimizer
        self.baselines: list[Values] = []
        self.first_values: list[Values] | None = None
        """The groups at the first step."""
        self.saved_values: list[list[Values]] = []
        """The groups at each `state_dict()` since the latest step."""
        self.next_values: list[Values] | None = None
        """The groups at the step before which the interval ended."""
        self._parent = parent
        self._loaded_rates: dict[int, float] = {}
        """The learning rate in the checkpoint, by the index of each group whose rate has been rebased."""

    def read_groups(self) -> list[Values]:
        return [read_values(group) for group in self.optimizer.param_groups]

    def extend_baselines(self) -> None:
        """Add new groups, and the keys that a scheduler has added, such as `initial_lr`."""
        for index, values in enumerate(self.read_groups()):
            if index < len(self.baselines):
                self.baselines[index] = {**values, **self.baselines[index]}
            else:
                self.baselines.append(values)

    def rebase_groups(self) -> None:
        """Rebase the groups that have just been loaded. A value that the script edited in the state is kept."""
        if not self._parent or self.first_values is not None:
            return
        self._loaded_rates.clear()
        for index, group, old_baseline, new_baseline in self._list_groups():
            saved_groups = [groups[index] for groups in self._parent["saved"] if index < len(groups)]
            for key, loaded_value in read_values(group).items():
                value = _rebase_value(key, loaded_value, old_baseline, new_baseline)
                if value != loaded_value and any(saved.get(key) == loaded_value for saved in saved_groups):
                    write_value(group, key, value)
                    if key == "lr":
                        self._loaded_rates[index] = loaded_value

    def rebase_above_floor(self, old_floor: float, new_floor: float) -> None:
        """Scale only the part of each loaded rate that lies above a cosine scheduler's `eta_min`."""
        for index, group, old_baseline, new_baseline in self._list_groups():
            old_base, new_base = get_base_rates(old_baseline, new_baseline)
            loaded_rate = self._loaded_rates.get(index)
            if loaded_rate is None or old_base == old_floor:
                continue
            if is_same_number(float(group["lr"]), new_base * loaded_rate / old_base):
                progress = (loaded_rate - old_floor) / (old_base - old_floor)
                write_value(group, "lr", new_floor + progress * (new_base - new_floor))

    def begin_training(self) -> None:
        """Before the first step, correct what has happened since the load, and record the groups."""
        for index, group, old_baseline, new_baseline in self._list_groups():
            old_base, new_base = get_base_rates(old_baseline, new_baseline)
            if index not in self._loaded_rates or not new_base:
                continue
            ratio = new_base / old_base
            rate = float(group["lr"])
            next_groups = self._parent and self._parent["next"]
            unbroken_rate = next_groups[index]["lr"] if next_groups else self._loaded_rates[index]
            is_scaled_twice = is_same_number(rate, self._loaded_rates[index] * ratio**2)
            if is_scaled_twice and not is_same_number(rate, unbroken_rate * ratio):  # The script scales it too.
                write_value(group, "lr", rate / ratio)
                if is_same_number(float(group.get("initial_lr", 0.0)), new_base * ratio):
                    write_value(group, "initial_lr", new_base)
        self._rebase_other_schedulers()
        self.extend_baselines()
        self.first_values = self.read_groups()

    def to_record(self) -> dict[str, Any]:
        return {
            "baselines": self.baselines,
            "first": self.first_values,
            "saved": self.saved_values,
            "next": self.next_values,
        }

    def _list_groups(self) -> list[tuple[int, dict[str, Any], Values, Values]]:
        """Return each group's index, the group, and its old and new baseline."""
        old_baselines = self._parent["baselines"] if self._parent else []
        return list(zip(range(len(old_baselines)), self.optimizer.param_groups, old_baselines, self.baselines))

    def _rebase_other_schedulers(self) -> None:
        """Replace stale base rates in the schedulers that refer to the optimizer, whatever their class."""
        replacements = {}
        for index, _, old_baseline, new_baseline in self._list_groups():
            old_base, new_base = get_base_rates(old_baseline, new_baseline)
            if index in self._loaded_rates and new_base:
                replacements[old_base] = new_base
                replacements[new_base * new_base / old_base] = new_base  # The script has scaled it too.
        new_bases = set(replacements.values())
        is_stale = False
        for attributes in _find_scheduler_attributes(self.optimizer) if replacements else ():
            for key, value in read_values(attributes).items():
                if "last" in key or value in new_bases or not any(name in key for name in _SCHEDULER_BASE_NAMES):
                    continue
                for stale_base, new_base in replacements.items():
                    if is_same_number(value, stale_base) and "min" not in key:
                        write_value(attributes, key, new_base)
                        is_stale = True
        next_groups = self._parent["next"] if is_stale and self._parent else None
        for index, group, old_baseline, new_baseline in self._list_groups() if next_groups else ():
            if next_groups and float(group["lr"]) == next_groups[index]["lr"]:  # It has stepped since its load.
                write_value(group, "lr", _rebase_value("lr", float(group["lr"]), old_baseline, new_baseline))


def rebase_scheduler(scheduler: Any, old_baseline: Values, new_baseline: Values) -> None:
    """Replace the constants that `scheduler` has just loaded. Step counts and the rest of its state are kept."""
    attributes = vars(scheduler)
    for key, loaded_value in read_values(attributes).items():
        name, _, index = key.partition(".")
        current = attributes[name][int(index)] if index else attributes[name]
        if key not in old_baseline or key not in new_baseline or isinstance(current, int):
            continue
        if name == "_last_lr":
            old_base = old_baseline.get(f"base_lrs.{index}", old_baseline[key])
            new_base = new_baseline.get(f"base_lrs.{index}", new_baseline[key])
            if old_base and old_base != new_base:
                attributes[name] = list(attributes[name])  # The loaded state may share the list.
                write_value(attributes, key, new_base * (loaded_value / old_base))
        elif loaded_value == old_baseline[key] != new_baseline[key]:
            write_value(attributes, key, new_baseline[key])


def _rebase_value(key: str, value: float, old_baseline: Values, new_baseline: Values) -> float:
    """Return what the script would have at `key` of a group, had it begun with `new_baseline`."""
    if key != "lr" and key in old_baseline and key in new_baseline:
        old_base, new_base = old_baseline[key], new_baseline[key]
    elif is_learning_rate(key):
        old_base, new_base = get_base_rates(old_baseline, new_baseline)
    else:
        return value
    if old_base == new_base:
        return value
    if value == old_base and (old_base or key != "lr"):
        return new_base
    if old_base and (is_learning_rate(key) or key == "weight_decay"):
        return new_base * (value / old_base)
    return value  # The script schedules it, as `OneCycleLR` does with momentum.


def _find_scheduler_attributes(optimizer: Any) -> list[dict[str, Any]]:
    """Return the attributes of each object that refers to `optimizer`, and can step and load a state."""
    objects = gc.get_objects()  # In a forked trial, these are only the script's own.
    scheduler_types = {
        kind
        for kind in set(map(type, objects))
        if hasattr(kind, "load_state_dict") and hasattr(kind, "step") and not hasattr(kind, "zero_grad")
    }
    attribute_dicts = [getattr(value, "__dict__", {}) for value in objects if type(value) in scheduler_types]
    return [attributes for attributes in attribute_dicts if any(value is optimizer for value in attributes.values())]
