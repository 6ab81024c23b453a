"""Records for `hpo init` what a script's config library, constants, optimizers and estimators hold."""

from __future__ import annotations

import ast
import os
import re
import sys

from .constants import evaluate_literal, find_definitions, is_literal, iter_environment_reads
from .import_hooks import call_after_import
from .libraries import is_library_path
from .observers import observe_calls
from .option_records import build_option, iter_nested_options, record_fields, record_options
from .seeding import get_seeder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from .option_records import Option

_CONFIG_MODULE_PATTERN = re.compile(r"(?i)conf|cfg|setting|param|const|hyper|option|default|args")
_LEARNING_RATE_PATTERN = re.compile(rb"""(?i)(?:lr|learning_rate)['"]? *(?:: *float *)?[=:] *[\d.]|(?:adam|sgd)\w?\(""")
_PROBE_SEED = 0
_EVENT_FLUSH_SECONDS = 1


class ScriptObserver:
    """Records a script's constants, and seeds the global generators so that two probes differ only by parameters."""

    def install(self) -> None:
        call_after_import("hydra._internal.hydra", _patch_hydra)
        call_after_import("omegaconf", _patch_omegaconf)
        call_after_import("yacs.config", _patch_yacs)
        call_after_import("torch.optim.optimizer", _patch_torch_optimizer)
        call_after_import("sklearn.base", _patch_sklearn)
        call_after_import("tensorboard.summary.writer.event_file_writer", _patch_event_writer)
        call_after_import("tensorboardX.event_file_writer", _patch_event_writer)
        get_seeder().set_seed(_PROBE_SEED)
        command_line = getattr(sys, "orig_argv", None)
        record_fields("process", "", {"parent": os.getppid(), "command": command_line, "environment": dict(os.environ)})

    def may_hold_settings(self, module_name: str, path: str) -> bool:
        """Return whether the module `module_name` is named like a config, or its file `path` sets a learning rate."""
        if _is_config_module(module_name):
            return True
        with open(path, "rb") as file:
            return bool(_LEARNING_RATE_PATTERN.search(file.read()))

    def observe_module(self, tree: ast.Module, module_name: str) -> None:
        """Record the constants in `tree`, the syntax tree of the module `module_name`."""
        if module_name == "__main__":
            get_seeder().set_seed(_PROBE_SEED)
        prefix = "" if module_name == "__main__" else f"{module_name}."
        if prefix and not _is_config_module(module_name):
            for is_nested in (False, True):
                record_options("literals", _iter_constants(tree, prefix, is_nested), is_fallback=True)
            return
        record_options("constants", _iter_constants(tree, prefix, is_nested=False))
        if not prefix:
            record_options("argv", _iter_argv_options(tree))
            record_options("literals", _iter_constants(tree, prefix, is_nested=True))
        variables = (build_option(name, os.environ.get(name, value)) for name, value in iter_environment_reads(tree))
        record_options("environment", variables)


def _is_config_module(module_name: str) -> bool:
    return bool(_CONFIG_MODULE_PATTERN.search(module_name.rpartition(".")[2]))


def _iter_constants(tree: ast.Module, prefix: str, is_nested: bool) -> Iterator[Option]:
    """Yield the constants in `tree` that are or are not nested, except those whose value depends on a condition."""
    for name, definitions in find_definitions(tree, prefix).items():
        node = definitions[0].node
        if definitions[0].scope.is_nested != is_nested:
            continue
        if isinstance(node, ast.IfExp) and _find_argv_index(node) >= len(sys.argv):
            # As in `float(sys.argv[1]) if len(sys.argv) > 1 else 0.5`.
            yield from (
                build_option(name, evaluate_literal(item)) for item in (node.body, node.orelse) if is_literal(item)
            )
        if not is_literal(node):
            continue
        values = [evaluate_literal(definition.node) for definition in definitions]
        is_ambiguous = any(definition.scope.is_conditional for definition in definitions) or "." in name[len(prefix) :]
        if not is_ambiguous or values.count(values[0]) == len(values):
            yield build_option(name, values[-1])


def _iter_argv_options(tree: ast.Module) -> Iterator[Option]:
    """Yield the variables in `tree` that are assigned one of the given arguments, as in `lr = float(sys.argv[1])`."""
    for name, definitions in find_definitions(tree).items():
        index = _find_argv_index(definitions[0].node)
        if 0 < index < len(sys.argv):
            yield build_option(name, sys.argv[index], positional=True, offset=len(sys.argv) - index)


def _find_argv_index(node: ast.expr) -> int:
    """Return the index with which `node` subscripts `sys.argv`, or 0 if it does not."""
    for item in ast.walk(node):
        if isinstance(item, ast.Subscript) and getattr(item.value, "attr", getattr(item.value, "id", None)) == "argv":
            index = item.slice if sys.version_info >= (3, 9) else getattr(item.slice, "value", None)
            if isinstance(index, ast.Constant) and isinstance(index.value, int):
                return index.value
    return 0


def _iter_omegaconf_options(config: Any) -> Iterator[Option]:
    """Yield the leaves of `config`. An interpolation follows its target, and so keeps its text."""
    for option in iter_nested_options(sys.modules["omegaconf"].OmegaConf.to_container(config)):
        if not option["name"].startswith("hydra."):
            yield build_option(option["name"], None if option["value"] == "???" else option["value"])


def _patch_hydra(hydra: Any) -> None:
    def iter_groups(instance: Any, config: Any) -> Iterator[Option]:
        for group, choice in config.hydra.runtime.choices.items():
            if not group.startswith("hydra/"):
                choices = instance.config_loader.get_group_options(group.partition("@")[0])
                yield build_option(group, choice, choices=choices)

    def observe_composition(config: Any, instance: Any, *args: Any, **kwargs: Any) -> None:
        record_options("hydra", _iter_omegaconf_options(config))
        record_options("hydra", iter_groups(instance, config))

    observe_calls(hydra.Hydra, "compose_config", observe_composition)


def _is_called_by_project() -> bool:
    """Return whether the project's code made the call that the calling function observes."""
    return not is_library_path(sys._getframe(3).f_code.co_filename)


def _patch_omegaconf(omegaconf: Any) -> None:
    def observe_result(config: Any, *args: Any, **kwargs: Any) -> None:
        if _is_called_by_project():
            record_options("omegaconf", _iter_omegaconf_options(config))

    def observe_dotlist(result: Any, *args: Any, **kwargs: Any) -> None:
        if _is_called_by_project():
            is_method = result is None
            record_options("omegaconf", _iter_omegaconf_options(args[0] if is_method else result), override_flag="")

    for name in ("merge", "structured"):
        observe_calls(omegaconf.OmegaConf, name, observe_result)
    for name in ("from_cli", "from_dotlist"):
        observe_calls(omegaconf.OmegaConf, name, observe_dotlist)
    for name in ("merge_with_cli", "merge_with_dotlist"):
        observe_calls(omegaconf.basecontainer.BaseContainer, name, observe_dotlist)


def _patch_yacs(yacs_config: Any) -> None:
    def observe_change(result: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        record_options("yacs", iter_nested_options(config))

    def observe_overrides(result: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        record_options("yacs", iter_nested_options(config), override_flag="")

    observe_calls(yacs_config.CfgNode, "merge_from_list", observe_overrides)
    for name in ("merge_from_other_cfg", "freeze"):
        observe_calls(yacs_config.CfgNode, name, observe_change)


def _patch_torch_optimizer(optimizer_module: Any) -> None:
    def observe_optimizer(result: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        record_fields("optimizer", type(optimizer).__name__, {"lr": float(optimizer.defaults["lr"])})

    observe_calls(optimizer_module.Optimizer, "__init__", observe_optimizer)


def _patch_sklearn(sklearn_base: Any) -> None:
    recorded_classes = set()

    def observe_fit(result: Any, estimator: Any) -> None:
        if type(estimator) in recorded_classes:  # An ensemble fits many estimators of one class.
            return
        recorded_classes.add(type(estimator))
        options = []
        for name, value in estimator.get_params(deep=False).items():
            constraints = estimator._parameter_constraints.get(name, ())
            choices = [
                choice for item in constraints for choice in getattr(item, "options", ()) if isinstance(choice, str)
            ]
            options.append(build_option(name, value, choices=sorted(choices)))
        record_fields("estimator", type(estimator).__name__, {"options": options})

    if hasattr(sklearn_base.BaseEstimator, "_validate_params"):  # From scikit-learn 1.2 on, every `fit` calls it.
        observe_calls(sklearn_base.BaseEstimator, "_validate_params", observe_fit)


def _patch_event_writer(writer_module: Any) -> None:
    """Make TensorBoard's writer flush often. By default it waits two minutes, which is longer than a probe runs."""
    original_init = writer_module.EventFileWriter.__init__

    def initialize_writer(
        self: Any, logdir: Any, max_queue_size: int = 10, flush_secs: float = 0, *args: Any, **kwargs: Any
    ) -> None:
        original_init(self, logdir, max_queue_size, _EVENT_FLUSH_SECONDS, *args, **kwargs)

    writer_module.EventFileWriter.__init__ = initialize_writer
