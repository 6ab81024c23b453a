"""Reading metrics from the files that a script writes."""

import shlex

import pytest

from helpers.commands import PARSE_ARGUMENTS_SOURCE, TRIAL_DIR_COMMAND_TRIAL, assert_values_equal_param
from helpers.inspection import get_statuses, get_values
from hpo_cli.worker.errors import ManifestMismatchError
from hpo_cli.worker.metrics.file_metrics import FileTailer
from hpo_cli.worker.metrics.records import extract_numbers

# For each value of `metrics_from`, code that defines `log_loss(step, loss)`.
LOGGER_SOURCES = {
    "{trial_dir}/**/metrics.csv": """
os.makedirs(trial_directory + "/version_0")
def write_rows(rows):  # Like Lightning: empty cells, and a full rewrite when a column is added.
    names = sorted({name for row in rows for name in row})
    lines = [names, *([str(row.get(name, "")) for name in names] for row in rows)]
    open(trial_directory + "/version_0/metrics.csv", "w").write("".join(",".join(line) + "\\n" for line in lines))
rows = []
def log_loss(step, loss):
    rows.extend([{"step": step, "train": 9}, {"step": step, "loss": loss}])
    if step == 1:
        rows.append({"late": 1})
    write_rows(rows)
""",
    "{trial_dir}/log.jsonl": """
def log_loss(step, loss):
    print(json.dumps({"step": step, "loss": loss}), file=open(trial_directory + "/log.jsonl", "a"))
""",
    "{trial_dir}/**/events.out.tfevents.*": """
from tensorboard.summary import Writer
writer = Writer(trial_directory + "/tb")
def log_loss(step, loss):
    writer.add_scalar("loss", loss, step)
    writer.flush()
""",
}


def tune_with_metric_files(project, source, metrics_from, **sections):
    trial = TRIAL_DIR_COMMAND_TRIAL | {"metrics_from": metrics_from}
    return project.run_experiment(PARSE_ARGUMENTS_SOURCE + source, trial=trial, **sections)


def read_growing_file(path, data, chunk_size=3):
    """Return the numeric records of `data`, which is written to `path` and read `chunk_size` bytes at a time."""
    tailer = FileTailer(str(path), "loss")
    records = []
    for end in range(0, len(data) + chunk_size, chunk_size):
        path.write_bytes(data[:end])
        records += tailer.read_records()
    records += tailer.read_records(is_complete=True)
    return [numbers for numbers in map(extract_numbers, records) if numbers]


@pytest.mark.parametrize("metrics_from", LOGGER_SOURCES)
@pytest.mark.slow
def test_growing_file_enables_pruning(project, metrics_from):
    training_loop = """
for step in range(1, 5):
    log_loss(step, x + 1 / step)
    time.sleep(600 if x and step == 2 else 0.02)
"""
    sections = {"engine": "grid", "search_space": {"x": {"values": [0, 1]}}, "early_stopping": {"min_steps": 2}}
    result = tune_with_metric_files(project, LOGGER_SOURCES[metrics_from] + training_loop, metrics_from, **sections)
    assert get_statuses(result) == ["completed", "stopped"]
    assert [trial.steps for trial in result.trials] == [4, 2]
    assert get_values(result) == [0.25, 1.5]


STANDARD_CSV = "epoch,loss,acc\n1,0.5,\n2,0.25,0.75\n"
CSV_DIALECTS = {
    "CRLF with BOM": STANDARD_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": STANDARD_CSV.replace("\n", "\r").encode(),
    "semicolons and decimal commas": b"sep=;\n" + STANDARD_CSV.replace(",", ";").replace(".", ",").encode(),
    "tabs": STANDARD_CSV.replace(",", "\t").encode(),
    "quotes, padding, title and empty rows": b'Results\n\n"epoch",  "loss",  acc\n1,"0.5",\n,,\n2, 0.25 ,0.75',
}


@pytest.mark.parametrize("data", CSV_DIALECTS.values(), ids=CSV_DIALECTS)
def test_csv_dialects_parse_identically(tmp_path, data):
    expected = [{"epoch": 1, "loss": 0.5}, {"epoch": 2, "loss": 0.25, "acc": 0.75}]
    assert read_growing_file(tmp_path / "metrics.csv", data) == expected


@pytest.mark.parametrize(
    ("file_name", "data", "message"),
    [
        ("metrics.csv", STANDARD_CSV.encode("utf-16"), "not UTF-8"),
        ("metrics.csv", b"epoch,loss\n1,0,5\n", "more cells than its header"),
        ("metrics.csv", b"loss,loss\n1,2\n", "two columns"),
        ("metrics.jsonl", b'{"loss": 1}\n{"loss": 2\n', "not JSON"),
    ],
)
def test_malformed_file_is_rejected(tmp_path, file_name, data, message):
    with pytest.raises(ManifestMismatchError, match=message):
        read_growing_file(tmp_path / file_name, data, chunk_size=99)


def test_json_document_is_parsed_when_complete(tmp_path):
    data = b'{\n "val": {\n  "loss": 2\n },\n "loss": 1\n}'
    assert read_growing_file(tmp_path / "metrics.json", data) == [{"val.loss": 2, "loss": 1}]


def test_tailer_reads_only_appended_records(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_text("loss\n" + "1\n" * 100_000)
    tailer = FileTailer(str(path), "loss")
    assert len(list(tailer.read_records())) == 100_000
    with path.open("a") as file:
        file.write("2\n")
    assert not tailer.reset_if_rewritten()
    assert list(tailer.read_records()) == [{"loss": "2"}]


@pytest.mark.parametrize("mode", ["w", "a"])
def test_shared_file_attributes_rows_to_trials(project, mode):
    source = f"print(json.dumps({{'loss': x}}), file=open('metrics.jsonl', '{mode}'))"
    result = tune_with_metric_files(project, source, "metrics.jsonl", resources={"workers": 2})
    assert_values_equal_param(result, "x")
    assert {trial.steps for trial in result.trials} == {1}


def test_objective_in_two_files_aborts_run(project):
    source = "for name in ('train', 'val'): open(f'{trial_directory}/{name}.csv', 'w').write('loss\\n1\\n')"
    tune_with_metric_files(project, source, "{trial_dir}/*.csv", exit_code=1)
    assert "is in both train.csv and val.csv" in project.last_process.stderr


@pytest.mark.slow
def test_missing_objective_lists_metrics_and_fix(project):
    source = """
print("speed: 3")
open(trial_directory + "/history.csv", "w").write(f"epoch,val_loss\\n1,{x}\\n")
"""
    project.run_experiment(PARSE_ARGUMENTS_SOURCE + source, trial=TRIAL_DIR_COMMAND_TRIAL, exit_code=1)
    error = project.last_process.stderr
    assert "printed: speed" in error
    assert "in {trial_dir}/history.csv: val_loss, epoch" in error

    suggested_fix = error.rpartition("add: ")[2].splitlines()[0]
    project.run_cli("run", "run", *shlex.split(suggested_fix))
    assert_values_equal_param(project.load_result(), "x")


# Writes the same files and tags as `SummaryWriter.add_scalar` and `add_hparams` in `torch.utils.tensorboard`.
ADD_HPARAMS_SOURCE = """
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.event_file_writer import EventFileWriter
def write_events(directory, *values):
    writer = EventFileWriter(trial_directory + directory)
    for step, value in enumerate(values):
        writer.add_event(Event(step=step, summary={"value": [value]}))
    writer.close()
write_events("/tb", *({"tag": "loss", "simple_value": loss} for loss in CURVE))
write_events("/tb/1700000000.5", {"tag": "_hparams_/session_end_info"}, {"tag": "loss", "simple_value": 7})
"""


@pytest.mark.parametrize(("curve", "expected_value"), [([3, 2], 2), ([], 7)])
@pytest.mark.slow
def test_add_hparams_value_is_used_only_without_curve(project, curve, expected_value):
    source = ADD_HPARAMS_SOURCE.replace("CURVE", str(curve))
    result = tune_with_metric_files(project, source, "{trial_dir}/tb", training={"max_trials": 1})
    assert result.best.value == expected_value
