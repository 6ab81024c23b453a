"""Samplers, which propose the next point of a search."""

from typing import Any

from hpo_cli.engines.samplers.base import Sampler
from hpo_cli.engines.samplers.model_free import GridSampler, RandomSampler, SobolSampler
from hpo_cli.manifest.schema import Manifest

SAMPLER_DEFAULTS: dict[str, dict[str, Any]] = {
    "tpe": {"n_initial": 6, "gamma": 0.1, "n_candidates": 24},
    "gp_bo": {"n_initial": 4, "acquisition": "log_ei"},
}
_MAX_GP_TRIALS = 1000


def choose_sampler(manifest: Manifest) -> str:
    """Return the sampler name that `engine: auto` resolves to for `manifest`.

    `hpo validate` calls this, so it must not import scipy.
    """
    return "tpe" if (manifest.training.max_trials or 0) > _MAX_GP_TRIALS else "gp_bo"


def create_sampler(name: str, manifest: Manifest, options: dict[str, Any]) -> Sampler:
    """Create the sampler `name`, with `options` as its keyword arguments.

    Model-based samplers are imported lazily, because they import scipy.
    """
    if name == "tpe":
        from hpo_cli.engines.samplers.tpe import TpeSampler

        return TpeSampler(manifest.space, manifest.seed, **options)
    if name == "gp_bo":
        from hpo_cli.engines.samplers.gp_bo import GpBoSampler

        return GpBoSampler(manifest.space, manifest.seed, **options)
    if name == "grid":
        return GridSampler(manifest.space)
    if name == "sobol":
        return SobolSampler(manifest.space, manifest.seed)
    return RandomSampler(manifest.space)
