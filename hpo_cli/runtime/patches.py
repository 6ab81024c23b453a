"""The patches through which hpo observes a command's libraries. To add one, list it in `install_patches`.

They are installed when a Python process starts, which for a fork server is before its trials. So a patched function
must read the current trial's settings from the environment each time it is called.
"""

from __future__ import annotations

import os
import sys

from .frameworks import install_framework_patches
from .import_hooks import call_after_import
from .saved_weights import install_saved_weights_patches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

TRACE_VARIABLE = "HPO_TRACE"
"""Two lines: the path of the trial's trace file, and the run directory."""
DESCRIBE_VARIABLE = "HPO_DESCRIBE"
"""If it is set, the script's command-line options are recorded too."""
_INTERVAL_VARIABLE = "HPO_INTERVAL"
GLOBALS_VARIABLE = "HPO_GLOBALS"
"""A JSON object of the values that replace the script's constants. It is also set, if empty, to run a notebook."""
CONFIG_VARIABLE = "HPO_CONFIG"
"""Two lines: the path of `trial.config`, and that of the trial's copy, which the script reads instead."""
AUDIT_SOCKET_VARIABLE = "HPO_AUDIT_SOCKET"
SHARED_GPU_VARIABLE = "HPO_SHARED_GPU"
"""It is set if the run's trials may share a GPU."""


def install_patches() -> None:
    if TRACE_VARIABLE in os.environ:
        call_after_import("argparse", _patch_argparse)
        call_after_import("hydra._internal.hydra", _patch_hydra)
        call_after_import("wandb", _patch_wandb)
        call_after_import("mlflow.tracking._tracking_service.client", _patch_mlflow)
        install_framework_patches(write_record)
        if _INTERVAL_VARIABLE in os.environ:
            from .interval import install_interval_patches

            install_interval_patches(write_record)
        else:
            install_saved_weights_patches(write_record)
        _install_parameter_patches()
    if SHARED_GPU_VARIABLE in os.environ:
        from .gpu_memory import install_gpu_memory_patches

        install_gpu_memory_patches()
    if AUDIT_SOCKET_VARIABLE in os.environ:
        from .audit_hook import AuditClient, AuditHook

        hook, client = AuditHook(), AuditClient(os.environ[AUDIT_SOCKET_VARIABLE])
        hook.report, hook.find_hidden_names = client.send_request, client.find_hidden_names


def _install_parameter_patches() -> None:
    """Install what passes parameters other than by arguments. The probes of `hpo init` may use any of it."""
    is_probe = DESCRIBE_VARIABLE in os.environ
    observer = None
    if is_probe:
        from .config_recording import ScriptObserver
        from .option_recording import install_parser_patches

        install_parser_patches()
        observer = ScriptObserver()
        observer.install()
    if is_probe or GLOBALS_VARIABLE in os.environ:
        from .program_loading import ProgramLoader

        ProgramLoader(observer).install()
    if is_probe or CONFIG_VARIABLE in os.environ:
        from .config_redirect import install_config_redirect

        install_config_redirect()


def write_record(kind: str, subject: str, detail: str = "") -> None:
    """Append a record to the current trial's trace file."""
    if TRACE_VARIABLE in os.environ:
        trace_path = os.environ[TRACE_VARIABLE].partition("\n")[0]
        descriptor = os.open(trace_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.write(descriptor, os.fsencode(f"{kind}\0{subject}\0{detail}\0"))
        os.close(descriptor)


def _patch_argparse(argparse: Any) -> None:
    """Record options that turn `False` into true, and which options each parser leaves unparsed."""
    original_get_value = argparse.ArgumentParser._get_value
    original_parse_known_args = argparse.ArgumentParser.parse_known_args

    def get_value(self: Any, action: Any, text: str) -> Any:
        if action.type is bool and text == "False":
            write_record("bool", "/".join(action.option_strings) or action.dest)
        return original_get_value(self, action, text)

    def parse_known_args(self: Any, args: Sequence[str] | None = None, namespace: Any = None) -> Any:
        result = original_parse_known_args(self, args, namespace)
        for argument in sys.argv[1:] if args is None else args:
            if isinstance(argument, str) and argument.startswith("--"):
                write_record("unread" if argument in result[1] else "parsed", argument.partition("=")[0])
        return result

    argparse.ArgumentParser._get_value = get_value
    argparse.ArgumentParser.parse_known_args = parse_known_args


def _patch_hydra(hydra: Any) -> None:
    """Hydra names its output directory by the second, so trials that start together would share one."""
    original_compose_config = hydra.Hydra.compose_config

    def compose_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = original_compose_config(self, *args, **kwargs)
        directory = sys.modules["omegaconf"].OmegaConf.to_container(config.hydra.run).get("dir")
        if "${now:" in str(directory) and TRACE_VARIABLE in os.environ:
            trace_path, run_directory = os.environ[TRACE_VARIABLE].split("\n")
            suffix = f"-{os.path.basename(run_directory)}-{os.path.basename(os.path.dirname(trace_path))}"
            config.hydra.run.dir = directory.rstrip("/") + "".join(char if char.isalnum() else "-" for char in suffix)
        return config

    hydra.Hydra.compose_config = compose_config


def _patch_mlflow(client_module: Any) -> None:
    from .mlflow_metrics import patch_tracking_client

    patch_tracking_client(client_module)


def _patch_wandb(wandb: Any) -> None:
    """Under `metrics_from: wandb`, keep the run's log in the trial's directory, whatever `dir` the script passes."""
    import functools

    original_init = wandb.init

    @functools.wraps(original_init)
    def init(*args: Any, **kwargs: Any) -> Any:
        trial_directory = os.path.dirname(os.environ.get(TRACE_VARIABLE, "").partition("\n")[0])
        if trial_directory and os.path.dirname(os.environ.get("WANDB_SWEEP_PARAM_PATH", "")) == trial_directory:
            if len(args) > 2:  # `dir` is the third parameter.
                args = (*args[:2], trial_directory, *args[3:])
            else:
                kwargs["dir"] = trial_directory
        return original_init(*args, **kwargs)

    wandb.init = init
