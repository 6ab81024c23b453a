"""After truncation, corruption or a failed write, a run opens with correct results or raises a clear error."""

import errno
import itertools
import json
import os
import resource
import shutil
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpo_cli
from helpers.inspection import get_finished_decisions, get_statuses, read_journal, read_run
from helpers.project import PBT_MANIFEST, SEARCH_MANIFEST, TRAINER_SOURCE, Project, get_decisions, replace_text
from hpo_cli import HpoError, UsageError
from hpo_cli.core.events import TrialSuggested
from hpo_cli.store.journal import FORMAT_VERSION, JournalWriter, read_events

INLINE_RESOURCES = {"resources": {"backend": "inline"}}
EXPERIMENTS = {
    "search": (
        "def objective(params):\n    for step in range(1, 5): yield params['x'] + 1 / step",
        SEARCH_MANIFEST | {"engine": {"name": "tpe", "n_initial": 2}, "early_stopping": {"min_steps": 1}},
    ),
    "pbt": (TRAINER_SOURCE, PBT_MANIFEST | {"training": {"pop_size": 2, "max_steps": 3, "evo_steps": 1}}),
}


class FinishedRun:
    """A finished run, whose journal tests modify in a copy."""

    def __init__(self, project):
        self.manifest_path = project.path / "hpo.yaml"
        self._directory = project.path / "run"
        self.result = hpo_cli.run(self.manifest_path, self._directory)
        self.decisions = get_decisions(self.result)
        self.journal = read_journal(project)
        self.lines = self.journal.splitlines(keepends=True)
        self.line_end_offsets = list(itertools.accumulate(map(len, self.lines)))

    def copy_with_journal(self, journal):
        """Return a new copy of the run directory whose journal holds the bytes `journal`."""
        copy_directory = self._directory.with_name("copy")
        shutil.rmtree(copy_directory, ignore_errors=True)
        shutil.copytree(self._directory, copy_directory)
        (copy_directory / "journal.jsonl").write_bytes(journal)
        return copy_directory


@pytest.fixture(scope="module", params=EXPERIMENTS)
def finished_run(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp(request.param))
    project.write_experiment(*EXPERIMENTS[request.param], **INLINE_RESOURCES)
    return FinishedRun(project)


def test_truncated_journal_reports_its_prefix(finished_run):
    events = [json.loads(line) for line in finished_run.lines]
    auxiliary_ids = {event["trial"] for event in events if "role" in event}
    result_offsets = [
        offset
        for offset, event in zip(finished_run.line_end_offsets, events, strict=True)
        if event["event"] == "end" and event["trial"] not in auxiliary_ids
    ]
    run_directory = finished_run.copy_with_journal(finished_run.journal)
    # Every size around the end of a line, and a sample of those inside one.
    sizes = {offset + shift for offset in finished_run.line_end_offsets[:-1] for shift in range(-2, 3)}
    for size in sorted(sizes.union(range(len(finished_run.journal), -1, -23), [0]), reverse=True):
        os.truncate(run_directory / "journal.jsonl", size)
        decisions = get_finished_decisions(hpo_cli.load(run_directory))
        assert all(decision in finished_run.decisions for decision in decisions)
        assert len(decisions) == sum(offset <= size for offset in result_offsets)


@pytest.mark.extended
def test_truncated_journal_continues_to_same_result(finished_run):
    expected_best = finished_run.result.best
    sizes = [offset - torn_bytes for offset in finished_run.line_end_offsets for torn_bytes in (0, 1)]
    for size in [0, *sizes]:
        run_directory = finished_run.copy_with_journal(finished_run.journal[:size])
        result = hpo_cli.run(run_directory)
        assert get_decisions(result) == finished_run.decisions
        assert get_decisions(hpo_cli.load(run_directory)) == finished_run.decisions
        assert result.best.test == expected_best.test
        assert bool(result.best.checkpoint) == bool(expected_best.checkpoint)


def inject_full_disk(system_call, successful_call_count):
    """Wrap `os.write` or `os.fsync` to raise ENOSPC after `successful_call_count` calls. A failing write is torn."""
    call_indices = itertools.count()

    def call_or_fail(descriptor, *data):
        if next(call_indices) < successful_call_count:
            return system_call(descriptor, *data)
        if data:
            system_call(descriptor, data[0][:17])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return call_or_fail


@pytest.mark.parametrize("call_name", ["write", "fsync"])
@pytest.mark.slow
def test_run_continues_after_any_failed_write(finished_run, monkeypatch, tmp_path, call_name):
    for successful_call_count in range(1000):
        run_directory = tmp_path / str(successful_call_count)
        with monkeypatch.context() as patch:
            patch.setattr(os, call_name, inject_full_disk(getattr(os, call_name), successful_call_count))
            try:
                hpo_cli.run(finished_run.manifest_path, run_directory)
                break
            except HpoError as error:
                assert "No space left on device" in str(error)
        assert get_decisions(hpo_cli.run(finished_run.manifest_path, run_directory)) == finished_run.decisions
    assert successful_call_count > 2


@pytest.mark.extended
def test_file_size_limit_fails_no_trial(project):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    growing_state = 'json.dumps(self.state) + " " * 9000 * len(self.state["lrs"])'
    source = replace_text(TRAINER_SOURCE, "json.dumps(self.state)", growing_state)
    project.write_experiment(source, PBT_MANIFEST)
    error = project.run_cli("run", "hpo.yaml", "--run-dir", "run", exit_code=1, preexec_fn=limit_file_size).stderr
    assert "cannot write to run" in error
    assert "Continue with: hpo run run" in error
    assert set(get_statuses(project.load_result())) == {"completed", "unfinished"}

    project.run_cli("run", "run")
    uninterrupted = project.run_experiment(source, PBT_MANIFEST, run_directory="uninterrupted")
    assert get_decisions(project.load_result()) == get_decisions(uninterrupted)


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_corrupt_byte_error_names_its_line(finished_run, relative_offset, bit_mask):
    journal = bytearray(finished_run.journal)
    offset = int(relative_offset * (len(journal) - 1))
    journal[offset] ^= bit_mask
    line_number = journal.count(b"\n", 0, offset) + 1
    with pytest.raises(UsageError, match=rf"journal.jsonl:{line_number}: the journal is corrupt|from a newer hpo"):
        hpo_cli.load(finished_run.copy_with_journal(journal))


@given(st.lists(st.integers(0, 14), max_size=20))
def test_shuffled_lines_load_or_raise_usage_error(finished_run, line_indices):
    journal = b"".join(finished_run.lines[index] for index in [0, *line_indices])
    try:
        result = hpo_cli.load(finished_run.copy_with_journal(journal))
    except UsageError as error:
        assert "a line is missing or repeated" in str(error)
        return
    for trial in result.trials:
        assert trial.params == finished_run.result.trials[trial.trial].params


def test_newer_format_requests_upgrade(finished_run):
    journal = replace_text(finished_run.journal, b'"format":%d,' % FORMAT_VERSION, b'"format":99,')
    with pytest.raises(UsageError, match="format 99, from a newer hpo"):
        hpo_cli.load(finished_run.copy_with_journal(journal))


@pytest.mark.parametrize(
    "body",
    [
        b'{"event":"run","format":%d,"anything":1' % (FORMAT_VERSION + 1),
        b'{"event":"novel"',
        b'{"event":"tick","new":1',
    ],
    ids=["format", "event", "field"],
)
def test_appended_newer_event_requests_upgrade(finished_run, body):
    journal = finished_run.journal + body + b',"crc":"%08x"}\n' % zlib.crc32(body)
    run_directory = finished_run.copy_with_journal(journal)
    for open_run in (hpo_cli.load, hpo_cli.run):
        with pytest.raises(UsageError, match="from a newer hpo; upgrade"):
            open_run(run_directory)
    assert (run_directory / "journal.jsonl").read_bytes() == journal


@pytest.mark.slow
def test_journal_keeps_reports_that_curve_downsamples(project):
    source = "def objective(params):\n    for step in range(200_000): yield {'loss': -step, 'other': 1}"
    assert project.run_experiment(source, training={"max_trials": 1}).best.value == -199_999
    journal_path = project.path / "run/journal.jsonl"
    rows = [row for _, event in read_events(journal_path) for row in getattr(event, "rows", ())]
    assert [(step, loss, other) for step, _, loss, other in rows] == [(i + 1, -i, 1) for i in range(200_000)]
    assert journal_path.stat().st_size < 32 * 200_000

    curve = read_run(project).history.trials[0].curve
    assert len(curve) < 2500
    assert curve[:2] == [(1, 0), (2, -1)]
    assert curve[-1] == (200_000, -199_999)


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(), lambda inner: st.lists(inner), max_leaves=4
)


@given(st.lists(JSON_VALUES, max_size=4), st.binary().filter(lambda data: b"\n" not in data))
def test_events_round_trip_despite_torn_lines(tmp_path, values, torn_line):
    path = tmp_path / "journal"
    path.write_bytes(b"")
    for value in values:
        writer = JournalWriter(path)
        writer.append([TrialSuggested(0, {"value": value}, 0, trial_id=0)])
        writer.close()
        with path.open("ab") as file:
            file.write(torn_line)
    assert [event.params["value"] for _, event in read_events(path)] == values


def test_journal_is_strict_json(project):
    source = "def objective(params): return {'other': float('nan'), 'loss': (params['x'] - 0.3) ** 2}"
    result = project.run_experiment(source)
    events = [json.loads(line, parse_constant=pytest.fail) for line in read_journal(project).splitlines()]
    suggested_params = [event["params"] for event in events if event["event"] == "suggest"]
    assert suggested_params == [trial.params for trial in result.trials]
    assert events[-2]["metrics"]["other"] == "NaN"
    assert result.trials[0].metrics["other"] is None
