"""Reading metrics from a script's printed output."""

import math
import re
import shlex
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpo_cli.core.aggregation import Objective
from hpo_cli.worker.errors import ManifestMismatchError, TrialError
from hpo_cli.worker.job import JobSpec
from hpo_cli.worker.metrics.printed_metrics import PrintedMetricReader
from hpo_cli.worker.metrics.series import MetricSeries
from hpo_cli.worker.metrics.streams import MAX_LINE_BYTES, LineSplitter
from hpo_cli.worker.reporter import Reporter

pytestmark = pytest.mark.quick


@dataclass
class ParsedOutput:
    """The metrics and step of each report that was not discarded, and the metrics outside any report."""

    reports: list
    steps: list
    final_metrics: dict


def parse_output(text, metric="loss", patterns=None, step_metric=None, chunk_size=7, **objective_options):
    """Pass `text` through the printed-metric pipeline, `chunk_size` bytes at a time."""
    patterns = patterns or {}
    objective = Objective(metric, **objective_options)
    reporter = Reporter(JobSpec("command", "", "", "", 0, objective, step_metric=step_metric))
    series = MetricSeries(metric, reporter, metric in patterns)
    reader = PrintedMetricReader(series, patterns, step_metric)
    splitter = LineSplitter(reader.prefilter_substrings)

    data = text.encode(errors="surrogateescape")
    chunks = [data[start : start + chunk_size] for start in range(0, len(data), chunk_size)]
    for chunk in [*chunks, b""]:
        for line in splitter.split_chunk(chunk):
            list(reader.process_line(line))
    list(reader.flush_reports())
    series.finalize_reports()
    reporter.check_folds()

    reports = []
    steps = []
    for batch in reporter.pop_unsent_reports():
        if batch.reset_mode == "void":
            reports.clear()
            steps.clear()
        reports += map(batch.get_metrics, range(len(batch.rows)))
        steps += [row[0] for row in batch.rows]
    return ParsedOutput(reports, steps, series.get_final_metrics(is_value_from_last_report=True))


def parse_curve(text, metric="loss", **options):
    """Return the last value of `metric` at each step."""
    output = parse_output(text, metric, **options)
    value_by_step = {step: report[metric] for step, report in zip(output.steps, output.reports, strict=True)}
    return list(value_by_step.values())


def format_epochs(template, values=(0.9, 0.8, 0.7)):
    """Repeat `template` for each of `values`, with the epoch for every `#` and the value for the first `V`."""
    return "".join(
        template.replace("#", str(epoch)).replace("V", str(value), 1) + "\n" for epoch, value in enumerate(values, 1)
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("loss=0.31", 0.31),
        ("epoch 3, loss: 4.1e-04, acc: 0.5\r\n", 4.1e-4),
        ("loss   =   -1.5E+3", -1500),
        ("The final loss: .5.", 0.5),
        ("loss: 97.5%", 97.5),
        ("{'loss': '0.4949', 'epoch': '1'}", 0.4949),
        ('{"loss": 0.25, "note": "loss=9"}', 0.25),
        ('INFO {"metrics": {"loss": 2}}', 2),
        ("global_step=476, loss=[13.]", 13),
        ("loss=np.float32(0.5)", 0.5),
        ("loss: tensor([0.25], grad_fn=<AddBackward0>)", 0.25),
        ("loss: tensor(2.5000e-01, device='cuda:0')", 0.25),
        ("\x1b[32mloss\x1b[0m=\x1b[1m0.7\x1b[0m", 0.7),
        ("INFO:root:loss=3", 3),
        ("\rloss: 0.9\rloss: 0.8\x08\x08\x08\rloss: 0.7\r\n", 0.7),
        ("\rloss: 0.9\x1b[A\nloss: 0.7\n", 0.7),
        ("caf\udce9 loss=1", 1),
        ("train_loss=9 val/loss=9 val.loss=9 val-loss=9 Loss=9 loss_total=9 loss=1", 1),
        ("loss=-inf", -math.inf),
        ("loss=6,000.0", 6000),
        ("loss=1,234,567", 1234567),
        ("step 250: loss 3.2, time 5", 3.2),
        ("loss=0.5 (best loss=0.3)", 0.5),
        ("│ loss │ 0.25 │", 0.25),
    ],
)
def test_complete_name_and_number_are_matched(text, expected):
    assert [report["loss"] for report in parse_output(text).reports] == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "loss: 9897/10000",
        "loss: 9897 / 10000 (99%)",
        "loss=1,234",
        "loss = 0.5 * x",
        "loss=0,31",
        "loss=1.2.3",
        "loss: 12:30",
        "loss=5ms",
        "loss=[1, 2]",
        "loss=1e",
        "loss: info",
        "loss=None",
    ],
)
@pytest.mark.parametrize("earlier_output", ["", "loss=1\n"])
def test_partial_number_is_rejected(text, earlier_output):
    with pytest.raises(TrialError, match="loss is not a"):
        parse_output(earlier_output + text)


EPOCH_LINES = format_epochs("epoch # loss=V")
AMBIGUOUS_OUTPUTS = {
    "same line": format_epochs("epoch # train loss: 2.5  val loss: V"),
    "labeled segments": format_epochs("Train: loss=2.5 acc=1 | Dev: acc=1 loss=V"),
    "separate lines": format_epochs("[train] epoch # loss=2.5\n[val] epoch # loss=V"),
    "trailing label": format_epochs("epoch # loss=2.5 (train)\nepoch # loss=V (val)"),
    "final test loss": format_epochs("epoch # val loss: V") + "Test set: Average loss: 0.1",
    "unlabeled and test loss": EPOCH_LINES + "test loss: 0.1",
    "JSON with split": format_epochs('{"split": "train", "loss": 2.5}\n{"split": "val", "loss": V}'),
    "nested JSON": format_epochs('{"train": {"loss": 2.5}, "val": {"loss": V}}'),
    "LightGBM": format_epochs("[#]\ttraining's loss: 2.5\tvalid_1's loss: V"),
    "custom labels": format_epochs("generator loss: 2.5\ndiscriminator loss: V"),
    "no separators": format_epochs("step #: train loss 2.5, val loss V"),
    "JSON line before text": '{"loss": 2.3}\n' + EPOCH_LINES,
}


@pytest.mark.parametrize("text", AMBIGUOUS_OUTPUTS.values(), ids=AMBIGUOUS_OUTPUTS)
def test_ambiguous_name_suggests_fix_per_series(text):
    with pytest.raises(ManifestMismatchError, match="matches different things") as raised:
        parse_output(text)
    curves = []
    for suggested_fix in re.findall(r"--set .*", str(raised.value)):
        key, _, value = shlex.split(suggested_fix)[1].partition("=")
        if key == "objective.metric":
            curves.append(parse_curve(text, value))
        else:
            curves.append(parse_curve(text, patterns={"loss": value}))
    assert len(curves) == 2
    assert curves.count([0.9, 0.8, 0.7]) == 1


TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 3\n    loss = 1\nValueError: loss=3\n'
UNAMBIGUOUS_OUTPUTS = {
    "final summary": EPOCH_LINES + "Finished. Final loss=0.70",
    "final summary with label": EPOCH_LINES + "Training complete. Validation loss: 0.7",
    "running best": format_epochs("epoch # loss=V\nbest loss: 0.5"),
    "improvement message": EPOCH_LINES.replace("0.8\n", "0.8\nsaved new best model, loss=0.8\n"),
    "duplicate log handler": "".join(f"{line}\nINFO:root:{line}\n" for line in EPOCH_LINES.splitlines()),
    "ranks": format_epochs("[rank 0] epoch # loss=V\n[rank 1] epoch # loss=2.5"),
    "ranks out of order": format_epochs("[rank1]: loss=2.5\n[rank0]: loss=V"),
    "unlabeled lagging rank": EPOCH_LINES + EPOCH_LINES,
    "occasional labels": "epoch 1 improved loss=0.9\nepoch 2 worse loss=0.8\nepoch 3 loss=0.7",
    "warning source line": EPOCH_LINES + "train.py:9: RuntimeWarning: overflow\n  loss = 0.5\n",
    "traceback": EPOCH_LINES + TRACEBACK,
    "prose": EPOCH_LINES + "checkpoint with the lowest loss: model.pt\nloss did not improve",
    "None before first evaluation": "epoch 0 loss=None\n" + EPOCH_LINES,
    "columns": "epoch  other  loss  time\n" + format_epochs("#  5.0  V  00:01\nsome note"),
    "bordered columns": "| epoch | loss |\n|---|---|\n" + format_epochs("| # | V |"),
    "key-value table": format_epochs("-----\n| rollout/ | |\n|   loss | V |\n| time/ | |\n|   fps | 8 |\n-----"),
    "text before JSON": "loss: 5\n" + format_epochs('{"loss": V}'),
    "training loss without separator": format_epochs("iter #: loss 2.5\nloss=V"),
}


@pytest.mark.parametrize("chunk_size", [7, 10_000])
@pytest.mark.parametrize("text", UNAMBIGUOUS_OUTPUTS.values(), ids=UNAMBIGUOUS_OUTPUTS)
def test_unambiguous_output_yields_exact_curve(text, chunk_size):
    assert parse_curve(text, chunk_size=chunk_size) == [0.9, 0.8, 0.7]


@pytest.mark.parametrize("template", ["loss=V", "epoch # loss=V"])
def test_constant_curve_keeps_all_steps(template):
    assert parse_curve(format_epochs(template, [0.5] * 3)) == [0.5] * 3


def test_restored_best_replaces_last_value():
    text = format_epochs("epoch # loss=V", [0.9, 0.2, 0.7]) + "Restored the best loss: 0.2"
    assert parse_curve(text) == [0.9, 0.2, 0.2]


@pytest.mark.parametrize(
    "text",
    [
        format_epochs("fold # loss=V"),
        format_epochs("Fold #/3\nloss=V"),
        EPOCH_LINES + format_epochs("epoch # loss=V", [0.6, 0.5]),
    ],
)
def test_folds_require_summary_or_aggregate(text):
    with pytest.raises(ManifestMismatchError, match=r"objective\.aggregate=mean"):
        parse_output(text)
    assert parse_curve(text + "Mean CV loss: 0.123")[-1] == 0.123
    assert parse_curve(text, aggregate="last") == parse_curve(text, aggregate="mean")


def test_metrics_on_separate_lines_are_recorded():
    output = parse_output("lr: 0.1\nloss=2\nacc=0.4\nlr: 0.05\nloss=1\nacc=0.6\ntest accuracy: 0.5\nsaving to a=1 now")
    assert output.reports == [{"lr": 0.1, "loss": 2}, {"lr": 0.05, "loss": 1}]
    assert output.final_metrics == {"lr": 0.05, "acc": 0.6, "test accuracy": 0.5}


def test_backtracking_pattern_times_out(monkeypatch):
    monkeypatch.setattr("hpo_cli.worker.metrics.patterns._TIMEOUT_SECONDS", 0.05)
    with pytest.raises(ManifestMismatchError, match=r"trial\.patterns\.loss took over"):
        parse_output("a" * 60 + "!", patterns={"loss": r"^(?:a|aa)+(\d)"})


def test_json_reports_disable_text_matching():
    output = parse_output('{"loss": 2, "acc": 0.5, "tag": "x"}\nbest loss: 1\n{"loss": 3}')
    assert output.reports == [{"loss": 2, "acc": 0.5}, {"loss": 3}]


def test_patterns_combine_across_lines():
    text = "step 250\ntrain loss 1.96, val loss 2.07, lr: 0.1\n"
    output = parse_output(text, "val", {"val": r"val loss (\S+)", "step": r"step (\d+)"}, "step")
    assert output.reports == [{"val": 2.07, "step": 250, "lr": 0.1}]


def test_metric_name_may_contain_spaces():
    output = parse_output("Average loss: 0.04\nloss: 9", "Average loss")
    assert output.reports[0]["Average loss"] == 0.04


def test_overlong_line_keeps_its_suffix():
    text = "\r" + "x" * (3 * MAX_LINE_BYTES) + "\rloss=1\n"
    assert parse_output(text, chunk_size=1 << 16).reports == [{"loss": 1}]


@given(st.floats(allow_nan=False), st.sampled_from(["loss={!r}", "a=1 loss: {:.17e}, b=2", "{{'loss': '{!r}'}}"]))
def test_floats_round_trip(value, template):
    assert parse_output(template.format(value)).reports[0]["loss"] == value


FUZZ_TOKENS = ["loss", "=", ": ", *'{}"[](1٣.e-', "nan", "\r", "\n", "\x1b[", "\udcff", " ", "9" * 400]


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(FUZZ_TOKENS) | st.text(max_size=2), max_size=14), st.sampled_from([{}, {"loss": "=(.*)?"}])
)
def test_fuzzed_output_yields_only_floats(tokens, patterns):
    try:
        output = parse_output("".join(tokens), patterns=patterns)
    except TrialError as error:
        assert "loss" in str(error)
        return
    for report in output.reports:
        assert "loss" in report
        assert all(type(value) is float for value in report.values())


@pytest.mark.parametrize(
    ("template", "metric"),
    [("val_errors_epoch={count}", "val_errors_epoch"), ("Epoch 1: loss={count} train_loss_epoch=0.{count}", "loss")],
)
def test_metric_that_ends_in_epoch_is_not_an_epoch_counter(template, metric):
    text = "".join(template.format(count=count) + "\n" for count in (9, 8, 7))
    assert parse_output(text, metric).steps == [1, 2, 3]
