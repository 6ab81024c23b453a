"""Derive from a manifest how many GPUs each trial needs, and whether sharing one could change its result."""

import math
import re
import shlex
from dataclasses import dataclass

from hpo_cli.manifest.schema import Manifest

_LAUNCHER_PATTERN = re.compile(
    r"(?:^|[\s/'\"])(?:torchrun|torch\.distributed\.(?:run|launch)|accelerate[ -]launch|fabric run"
    r"|deepspeed|horovodrun|mpirun|mpiexec)\s"
)
_PROCESS_COUNT_PATTERN = re.compile(r"\s(?:--nproc[-_]per[-_]node|--num[-_](?:processes|gpus)|--devices|-np?)[= ](\S+)")
_SINGLE_PROCESS_LAUNCHERS = ("torch", "fabric")
"""Without an option, these start one process. The others start one for each visible GPU."""

# Each of the next two patterns matches one token of a metric's name.
_TIMING_TOKEN_PATTERN = re.compile(
    r"\w*time|timing|latenc\w+|duration|elapsed|wall\w*|speed\w*|throughput|delay|[mnuµ]?s|m?secs?|(?:milli)?seconds?"
    r"|minutes?|hours?|[fiqrst]ps|t?flops|ttft|tpot|rtf|energy|power|watts?|joules?|util\w*"
)
_QUALITY_TOKEN_PATTERN = re.compile(
    r"\w*loss|nll|elbo|kl|\w*likelihood|\w*entropy|perplexity|ppl|bp[bcd]|r?ms?l?e|s?ma[ps]?e|l[12]|m?err(?:or)?"
    r"|[wc]er|fid|acc\w*|\w*au(?:c|roc|prc)\w*|f1|r2|top\d*|score|precision|recall|m?ap\d*|m?iou|dice|bleu|rouge\w*"
    r"|ndcg|mrr|ssim|psnr|lpips|pearson\w*|spearman\w*|corr\w*|mcc|kappa|match|success|rewards?|rew|returns?"
    r"|params|parameters|size"
)
_TIME_LIMIT_PATTERN = re.compile(
    r"(?i)(?<![a-z])(?:max[-_](?:run[-_]?)?(?:time|seconds|minutes|hours)|time[-_](?:limit|budget))(?![a-z]|[-_]steps)"
)


@dataclass(frozen=True)
class GpuRequirements:
    """What `gpus_per_trial: auto` must respect."""

    launcher_gpu_count: float = 1
    """The number of processes that the command's launcher starts, or infinity if it starts one for each GPU."""
    exclusive_reason: str | None = None
    """Why each trial needs a GPU to itself, as a clause of a message."""
    timing_metric: str | None = None
    """An objective or outcome constraint that is named as a timing, which trials on shared cores would distort."""


def derive_gpu_requirements(manifest: Manifest) -> GpuRequirements:
    """Return the requirements of the trials of `manifest`."""
    command = manifest.trial.command or ""
    command_line = command if isinstance(command, str) else shlex.join(map(str, command))
    launcher_gpu_count = _count_launcher_processes(command_line)
    setting_names = " ".join([command_line, *manifest.trial.args, *manifest.search_space])
    if launcher_gpu_count > 1:
        exclusive_reason: str | None = "its launcher may start several processes"
    elif match := _TIME_LIMIT_PATTERN.search(setting_names):
        exclusive_reason = f"{match[0]} may limit its training by time"
    else:
        exclusive_reason = _describe_possible_timing(manifest)
    metric_names = [manifest.objectives.primary.metric, *manifest.objectives.secondary_metrics]
    return GpuRequirements(launcher_gpu_count, exclusive_reason, next(filter(_is_timing, metric_names), None))


def _is_timing(name: str | None) -> bool:
    return any(map(_TIMING_TOKEN_PATTERN.fullmatch, _split_metric_name(name)))


def _count_launcher_processes(command_line: str) -> float:
    launcher_match = _LAUNCHER_PATTERN.search(command_line)
    if not launcher_match:
        return 1
    count_match = _PROCESS_COUNT_PATTERN.search(command_line, launcher_match.end() - 1)
    if not count_match:
        return 1 if any(name in launcher_match[0] for name in _SINGLE_PROCESS_LAUNCHERS) else math.inf
    count_text = count_match[1].strip("'\"")
    return max(1, int(count_text)) if count_text.isdecimal() else math.inf


def _describe_possible_timing(manifest: Manifest) -> str | None:
    """Name a metric that decides the result of `manifest` and may be a timing, or return None.

    A name that is neither a known timing nor a known measure of quality is assumed to be a timing, unless the manifest
    sets `gpus_per_trial: auto` explicitly.
    """
    objectives = manifest.objectives
    names = [objectives.primary.metric, *objectives.secondary_metrics]
    if manifest.training.cost_metric:
        names.append(manifest.training.cost_metric)
    for name in names:
        if _is_timing(name):
            return f"{name} may be a timing"
    if manifest.resources.gpus_per_trial == "auto":
        return None
    for name in names:
        if not any(map(_QUALITY_TOKEN_PATTERN.fullmatch, _split_metric_name(name))):
            return f"{name or 'the objective'} may be a timing (if it is not, write `gpus_per_trial: auto`)"
    return None


def _split_metric_name(name: str | None) -> list[str]:
    """Return the lowercase tokens of `name`, which is split at punctuation and in camel case."""
    return re.split(r"[\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name or "").lower())
