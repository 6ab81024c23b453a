"""`hpo export --to tensorboard`, read back through TensorBoard's own web application."""

import json
import math
import shutil

import pytest
from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from tensorboard.plugins.scalar.scalars_plugin import OutputFormat, ScalarsPlugin
from tensorboard.plugins.text.text_plugin import TextPlugin
from werkzeug.test import Client

from helpers.exports import MARKUP, SECRET, run_edited_search
from helpers.project import QUADRATIC_SOURCE, Project
from helpers.saved_runs import copy_saved_runs


class Dashboards:
    """The back ends of TensorBoard's dashboards for `log_directory`."""

    def __init__(self, log_directory):
        multiplexer = plugin_event_multiplexer.EventMultiplexer(size_guidance={"tensors": 0})
        multiplexer.AddRunsFromDirectory(str(log_directory)).Reload()
        self._context = TBContext(data_provider=data_provider.MultiplexerDataProvider(multiplexer, str(log_directory)))

    def get_hparams_by_session(self):
        application = HParamsPlugin(self._context).get_plugin_apps()["/session_groups"]
        request = {"allowedStatuses": [0, 1, 2, 3], "sliceSize": 1000}
        groups = json.loads(Client(application).post(data=json.dumps(request)).data)["sessionGroups"]
        return {group["name"]: group["hparams"] for group in groups}

    def get_curve(self, session, tag):
        points, _ = ScalarsPlugin(self._context).scalars_impl(
            context.RequestContext(), tag, session, "", OutputFormat.JSON
        )
        return [(step, value) for _, step, value in points]

    def get_error_html(self, session):
        (entry,) = TextPlugin(self._context).text_impl(context.RequestContext(), session, "hpo/error", "", True)
        return entry["text"]


@pytest.fixture(scope="module")
def exported_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("exported"))
    run_edited_search(project)
    project.run_cli("export", "run", "--to", "tensorboard")
    return project


@pytest.fixture(scope="module")
def dashboards(exported_project):
    return Dashboards(exported_project.path / "run/exports/tensorboard")


@pytest.mark.slow
def test_each_trial_has_params_and_outdated_mark(exported_project, dashboards):
    hparams_by_session = dashboards.get_hparams_by_session()
    assert len(hparams_by_session) == 13
    for trial in exported_project.load_result().trials:
        hparams = hparams_by_session[f"run/trial-{trial.trial:02}{'-outdated' * trial.outdated}"]
        assert hparams["x"] == trial.params["x"]
        assert hparams["../kind[0]"] == (trial.params["../kind[0]"] or "null")
        assert hparams["~hpo.status"] == trial.status
        assert hparams["~hpo.outdated"] == trial.outdated


def test_winner_has_curves_and_ranked_value(exported_project, dashboards):
    best = exported_project.load_result().best
    (session,) = [name for name, hparams in dashboards.get_hparams_by_session().items() if hparams["~hpo.winner"]]
    assert session == f"run/trial-{best.trial:02}"
    expected_curve = [(step, pytest.approx(best.value + offset)) for step, offset in ((1, 2), (2, 0), (3, 1))]
    assert dashboards.get_curve(session, "loss") == expected_curve
    assert dashboards.get_curve(session, "hpo/final/loss") == [(3, pytest.approx(best.value))]
    assert math.isnan(dashboards.get_curve(session, "acc@1")[-1][1])


def test_error_is_literal_text(dashboards):
    session = next(name for name in dashboards.get_hparams_by_session() if name.startswith("run/trial-00"))
    assert MARKUP.replace("<", "&lt;").replace(">", "&gt;") + " ***" in dashboards.get_error_html(session)


def test_secret_is_in_no_file(exported_project):
    paths = list(exported_project.path.glob("run/exports/**/*tfevents*"))
    assert len(paths) == 13
    assert not any(SECRET.encode() in path.read_bytes() for path in paths)


@pytest.mark.slow
def test_export_replaces_only_its_own_files(project):
    project.run_experiment(QUADRATIC_SOURCE)
    notes_path = project.write_file("logs/run/trial-0/notes.txt", "the user's")
    project.run_cli("export", "run", "--to", "tensorboard", "--output", "logs")
    project.run_cli("run", "run", "--set", "training.max_trials=11")
    project.run_cli("export", "run", "--to", "tensorboard", "--output", "logs")
    assert len(Dashboards(project.path / "logs").get_hparams_by_session()) == 11
    assert notes_path.exists()

    shutil.rmtree(project.path / "run")
    project.run_experiment(QUADRATIC_SOURCE)
    process = project.run_cli("export", "run", "--to", "tensorboard", "--output", "logs", exit_code=2)
    assert "is from another run" in process.stderr
    assert len(list(project.path.glob("logs/**/*tfevents*"))) == 11


@pytest.mark.parametrize(
    ("format_name", "run_name"),
    [
        ("format-1", "search-killed"),
        ("format-1", "pbt"),
        ("format-2", "search-repeats-killed"),
        ("format-2", "search-multi-objective-killed"),
    ],
)
def test_saved_run_exports_reported_values(project, format_name, run_name):
    copy_saved_runs(project, format_name)
    project.run_cli("export", run_name, "--to", "tensorboard", "--output", "logs")
    report = json.loads((project.path / f"{run_name}.expected.json").read_text())
    dashboards = Dashboards(project.path / "logs")
    session_by_number = {hparams["~hpo.trial"]: name for name, hparams in dashboards.get_hparams_by_session().items()}
    assert len(session_by_number) == len(report["trials"])
    for trial in report["trials"]:
        if trial["value"] is not None:
            curve = dashboards.get_curve(session_by_number[trial["trial"]], f"hpo/final/{report['metric'] or 'value'}")
            assert [value for _, value in curve] == [pytest.approx(trial["value"])]


def test_population_winner_has_schedule(project):
    copy_saved_runs(project, "format-2")
    project.run_cli("export", "pbt", "--to", "tensorboard", "--output", "logs")
    best = project.load_result("pbt").best
    dashboards = Dashboards(project.path / "logs")
    expected_schedule = [(interval["step"], pytest.approx(interval["params"]["lr"])) for interval in best.schedule]
    assert dashboards.get_curve(f"pbt/trial-{best.trial}", "hpo/schedule/lr") == expected_schedule
    assert len(dashboards.get_curve(f"pbt/trial-{best.trial}", "hpo/lineage/value")) >= len(best.schedule)
    ((_, test_value),) = dashboards.get_curve(f"pbt/trial-{best.trial}", "hpo/test/held_out")
    assert test_value == pytest.approx(best.test["held_out"])


def test_repeats_and_confirmation_have_curves(project):
    source = "import random\ndef objective(params): return {'loss': params['x'] + random.random()}"
    trial = {"function": "train.py:objective", "repeats": 2}
    result = project.run_experiment(source, trial=trial, training={"max_trials": 1}, confirm={"top": 1, "repeats": 2})
    project.run_cli("export", "run", "--to", "tensorboard", "--output", "logs")
    dashboards = Dashboards(project.path / "logs")
    tags = ("loss", "repeat-1/loss", "hpo/confirm/loss")
    values = [value for tag in tags for _, value in dashboards.get_curve("run/trial-0", tag)]
    assert values == pytest.approx([*result.trials[0].repeat_values, result.best.confirm.mean])


@pytest.mark.parametrize(("output", "message"), [("train.py", "is a file"), ("file:///logs", "takes a path")])
def test_bad_output_is_rejected(exported_project, output, message):
    process = exported_project.run_cli("export", "run", "--to", "tensorboard", "--output", output, exit_code=2)
    assert message in process.stderr
