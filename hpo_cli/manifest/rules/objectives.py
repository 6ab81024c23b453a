"""Rules for the objectives, and for the features that multi-objective runs do not support."""

from collections.abc import Iterator

from hpo_cli.core.expressions import Expression, ExpressionError
from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath
from hpo_cli.manifest.schema import Manifest

_OBJECTIVE_PATHS: tuple[KeyPath, ...] = ((), ("objective",))
_CONSTRAINTS_HINT = "keep one objective, and write the others as `constraints`, such as `latency_ms <= 5`"


def check_objectives(manifest: Manifest) -> Iterator[Diagnostic]:
    """Check that each objective has a goal and a distinct metric, and that `step_metric` applies."""
    sections = manifest.objective_sections
    is_multi_objective = len(sections) > 1
    seen_metrics: set[str | None] = set()
    for index, (path, section) in enumerate(sections.items()):
        if not section.is_set("goal"):
            message = "say which way is better: `goal: minimize` or `goal: maximize`"
            yield Diagnostic((*path, "goal"), message, depends_on=_OBJECTIVE_PATHS)

        if not section.metric and manifest.trial.is_set("command"):
            message = "name the metric that the command prints, such as `metric: val_loss`"
            yield Diagnostic((*path, "metric"), message, depends_on=_OBJECTIVE_PATHS)
        elif not section.metric and is_multi_objective:
            message = "each of several objectives needs its metric's name"
            yield Diagnostic((*path, "metric"), message, depends_on=_OBJECTIVE_PATHS)
        elif section.metric in seen_metrics:
            yield Diagnostic((*path, "metric"), f"{section.metric} is an objective already; remove one")
        seen_metrics.add(section.metric)
        if section.expr and section.metric != section.expr:
            yield Diagnostic((*path, "metric"), "an objective has either `metric` or `expr`; remove one")
        elif section.expr:
            yield from _check_expression(manifest, section.expr, (*path, "expr"))

        if section.step_metric and manifest.trial.kind == "trainer":
            yield Diagnostic((*path, "step_metric"), "a trainer's steps are counted for it; remove this")
        elif section.step_metric and index > 0:
            yield Diagnostic((*path, "step_metric"), "the first objective's reports are the steps; move this there")
    if is_multi_objective:
        yield from _check_single_objective_features(manifest)


def _check_expression(manifest: Manifest, text: str, path: KeyPath) -> Iterator[Diagnostic]:
    """Check that `text`, the expression at `path`, can be parsed and names a metric."""
    try:
        names = Expression(text).names
    except ExpressionError as error:
        yield Diagnostic(path, str(error))
        return
    if names <= {*manifest.search_space, *manifest.trial.args}:
        yield Diagnostic(path, "names no metric; use one that the trial reports, as in `val_loss + 0.1 * latency`")


def _check_single_objective_features(manifest: Manifest) -> Iterator[Diagnostic]:
    """Reject the features that need a total order of trials, in a multi-objective `manifest`."""
    if manifest.is_pbt:
        message = f"PBT copies the best member, so it needs a single ranking; {_CONSTRAINTS_HINT}"
        yield Diagnostic(("objective",), message)
    if manifest.early_stopping:
        message = f"would stop trials that trade one objective for another; remove it, or {_CONSTRAINTS_HINT}"
        yield Diagnostic(("early_stopping",), message)
    if manifest.confirm:
        message = "picks one winner, and several objectives have a Pareto front; use `trial.repeats` against noise"
        yield Diagnostic(("confirm",), message)
    for path, section in manifest.objective_sections.items():
        if section.target is not None:
            message = (
                "cannot end a search for a Pareto front; write it under `constraints` if every winner must reach it"
            )
            yield Diagnostic((*path, "target"), message)
