"""Output that does not determine one number, and the replayed fixes that are offered for it."""

import pytest

from helpers.printed_output import PrintedTrial
from hpo_cli.worker.errors import TrialError
from hpo_cli.worker.metrics.fix_replay import OutputRecording

pytestmark = pytest.mark.quick

METER_LINES = "".join(
    f"Epoch: [{epoch}][ 1/40]\tLoss 2.0000 (2.0000)\n"
    f"Test: [ 1/21]\tLoss 0.5000 (0.5000)\n"
    f"Test: [11/21]\tLoss 0.1000 (0.7000)\nTest: [21/21]\tLoss 0.2000 ({average})\n"
    for epoch, average in enumerate(["0.9100", "0.8100"])
)
TITLED_TABLES = "".join(
    f"[07/21 10:33:29 d2.eval]: Evaluation results for {task}:\n| AP | AP50 | AP75 |\n|:--:|:--:|:--:|\n"
    f"| {value} | 60.1 | 44.2 |\n[07/21 10:33:29 d2.eval]:\n| class | AP | AP |\n| person | 50.1 | 30.2 |\n"
    for task, value in [("bbox", 30.5), ("segm", 20.5), ("bbox", 40.5), ("segm", 35.5)]
)


def get_pattern(fix):
    (pattern,) = fix.overrides.values()
    return pattern


def test_meter_fix_reads_last_average_of_each_evaluation():
    (fix,) = PrintedTrial(METER_LINES, "Test Loss").list_working_fixes()
    assert fix.value == 0.81
    assert PrintedTrial(METER_LINES, "Test Loss", get_pattern(fix)).read_curve() == [0.91, 0.81]


def test_fix_that_needs_another_is_completed():
    fixes = PrintedTrial(METER_LINES, "Loss").list_working_fixes()
    assert [fix.value for fix in fixes] == [2.0, 0.81]


@pytest.mark.parametrize("template", ["loss: {} (avg: {})", "loss={} avg={}", "loss {} [mean {}]"])
def test_labeled_average_is_ambiguous(template):
    text = "\n".join(template.format(*values) for values in [(0.5, 0.91), (0.2, 0.81)])
    assert [fix.value for fix in PrintedTrial(text, "loss").list_working_fixes()] == [0.81]


@pytest.mark.parametrize(
    "text",
    [
        "loss: 0.90 (0.02)\nloss: 0.50 (0.03)",
        "loss: 0.40 (0.40)\nloss: 0.50 (0.40)",
        "loss: 0.9 (3)\nloss: 0.5 (4)",
        "loss: 0.9 (0.8s)\nloss: 0.5 (0.7s)",
    ],
    ids=["deviation", "running best", "iteration", "duration"],
)
def test_other_number_in_parentheses_is_not_ambiguous(text):
    assert PrintedTrial(text, "loss").read_value() == 0.5


def test_titled_tables_are_offered_by_label():
    fixes = PrintedTrial(TITLED_TABLES, "AP").list_working_fixes()
    assert [(get_pattern(fix), fix.value) for fix in fixes] == [("bbox AP", 40.5), ("segm AP", 35.5)]
    assert PrintedTrial(TITLED_TABLES, "bbox AP").read_curve() == [30.5, 40.5]


def test_labeled_rows_are_offered_by_label():
    text = "Class  Images  mAP50\nall  128  0.61\nperson  128  0.75"
    fixes = PrintedTrial(text, "mAP50").list_working_fixes()
    assert [(get_pattern(fix), fix.value) for fix in fixes] == [("all mAP50", 0.61), ("person mAP50", 0.75)]


def test_log_line_is_no_table_row():
    text = "epoch  lr  loss  acc\n1  0.1  0.9  0.5\n2027-01-09 10:33:29 INFO saving\n2  0.1  0.8  0.6"
    assert PrintedTrial(text, "loss").read_curve() == [0.9, 0.8]


@pytest.mark.parametrize(
    "number", ["4.0f-5", "0.00004f0", "4.0D-05", "0.4d-4", "4.0×10⁻⁵", "4.0 x 10^-5", "4*10**-5", "4.0e−5"]
)
@pytest.mark.parametrize("pattern", [None, r"val_loss = (.+)"])
def test_exponent_notations_are_read_whole(number, pattern):
    assert PrintedTrial(f"val_loss = {number}", pattern=pattern).read_value() == 4e-5


@pytest.mark.parametrize(
    ("number", "pattern", "expected_values"),
    [
        ("1.5e-05", r"=([\d.]+)", [1.5e-5]),
        ("4.0f-5", r"=([-+\d.e]+)", [4e-5]),
        ("0.25", r"=(\d+)", [0.25]),
        ("0.25", r"(\d+)$", [0.25]),
        ("-0.25", r"loss.*?([\d.]+)", [-0.25]),
        ("1,234.5", r"=([\d.]+)", [1234.5]),
        ("0,25", r"=([\d.]+)", []),
        ("1.2k", r"=([\d.]+)", []),
    ],
)
def test_pattern_that_captures_part_of_number_fails(number, pattern, expected_values):
    fixes = PrintedTrial(f"val_loss={number}", pattern=pattern).list_working_fixes()
    assert [fix.value for fix in fixes] == expected_values


@pytest.mark.parametrize(
    ("text", "pattern", "expected"),
    [
        ("correct 9897/10000", r"(\d+)/", 9897),
        ("3,456,0.25", r",([\d.]+)$", 0.25),
        ("3,456,0.25", r"^\d+,(\d+),", 456),
        ("saved model-0.25.pt", r"model-(\d\.\d+)", 0.25),
        ("took 12.5ms.", r"took ([\d.]+)", 12.5),
        ("size 1.5M", r"size ([\d.]+)M", 1.5),
        ("The loss is 0.25.", r"is ([\d.]+)", 0.25),
    ],
)
def test_pattern_that_captures_whole_number_is_accepted(text, pattern, expected):
    assert PrintedTrial(text, pattern=pattern).read_value() == expected


@pytest.mark.parametrize(
    ("text", "expected_values"),
    [("val_loss: 98/100", [98]), ("val_loss=1,234", [1234]), ("val_loss=5ms", [5]), ("val_loss=12:30", [])],
)
def test_number_format_fix_is_offered_only_if_it_works(text, expected_values):
    assert [fix.value for fix in PrintedTrial(text).list_working_fixes()] == expected_values


@pytest.mark.parametrize(
    "text",
    [
        'INFO {"val_loss": 0.1, "note": "val_loss=4"}',
        "{'note': 'it said \"val_loss\": 4', 'val_loss': '0.1'}",
        'val_loss=0.1\n{"note": "val_loss=4"}\n{"message": "val_loss=4"}',
        '{"message": "val_loss=4"}\nval_loss 0.1',
        '{"level": "INFO", "message": "epoch 1 val_loss=0.1"}',
    ],
)
def test_json_string_never_competes_with_report(text):
    assert PrintedTrial(text).read_curve() == [0.1]


def test_unit_fix_refuses_other_unit():
    (fix,) = PrintedTrial("val_loss=950ms").list_working_fixes()
    with pytest.raises(TrialError, match=r"not a plain number in `val_loss=1\.2s`"):
        PrintedTrial("val_loss=950ms\nval_loss=1.2s", pattern=get_pattern(fix)).read_value()


def test_recording_keeps_metric_lines_among_many_others():
    recording = OutputRecording(["val loss"])
    for line in ["val loss 0.5", *(f"progress {index}" for index in range(50_000))]:
        recording.add_line(line)
    assert recording.lines[0] == "val loss 0.5"
    assert len(recording.lines) <= 20_000
