"""Write trial records as TensorBoard event files, for its Scalars, HParams and Text dashboards."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from hpo_cli.core.errors import UsageError
from hpo_cli.report.trackers.records import TrialRecord

_SESSION_STATUS = {
    "completed": api_pb2.STATUS_SUCCESS,
    "stopped": api_pb2.STATUS_SUCCESS,
    "failed": api_pb2.STATUS_FAILURE,
    "unfinished": api_pb2.STATUS_RUNNING,
}


def write_event_files(records: Iterable[TrialRecord], directory: Path, run_id: str) -> None:
    """Write a subdirectory of `directory` for each of `records`, in place of an earlier export of `run_id`."""
    file_name = f"events.out.tfevents.hpo-{run_id}"
    _remove_previous_export(directory, file_name)
    for record in records:
        (directory / record.name).mkdir(parents=True, exist_ok=True)
        with closing(RecordWriter((directory / record.name / file_name).open("wb"))) as writer:
            for event in _iter_events(record, session_name=f"{directory.name}/{record.name}"):
                writer.write(event.SerializeToString())


def _remove_previous_export(directory: Path, file_name: str) -> None:
    """Delete the files named `file_name` under `directory`. Raises UsageError if it has other event files."""
    paths = list(directory.glob("*/*tfevents*"))
    if foreign_path := next((path for path in paths if path.name != file_name), None):
        raise UsageError(f"{foreign_path} is from another run; give --output another directory")
    for path in paths:
        path.unlink()
        with suppress(OSError):  # The user has put other files there.
            path.parent.rmdir()


def _iter_events(record: TrialRecord, session_name: str) -> Iterator[Event]:
    start_timestamp = record.start_timestamp
    yield Event(wall_time=start_timestamp, file_version="brain.Event:2")
    # The dashboard initially shows the first five names in sorted order, and `~` sorts after the user's.
    tags = {f"~{key}": value for key, value in record.tags.items()}
    hparams = hparams_pb(record.params | tags, trial_id=session_name, start_time_secs=start_timestamp)
    yield Event(wall_time=start_timestamp, summary=hparams)

    # One event holds all metrics of a report, which makes the file smaller and faster to write.
    values_by_report = defaultdict[tuple[float, int], list[Summary.Value]](list)
    for name, points in record.curves.items():
        for step, timestamp, value in points:
            values_by_report[timestamp, step].append(Summary.Value(tag=name, simple_value=value))
    for (timestamp, step), values in values_by_report.items():
        yield Event(wall_time=timestamp, step=step, summary=Summary(value=values))

    end_timestamp = record.end_timestamp or start_timestamp
    if record.error:
        # TensorBoard renders text as Markdown, in which an indented block is literal.
        yield Event(wall_time=end_timestamp, summary=text_pb("hpo/error", textwrap.indent(record.error, "    ")))
    end_info = plugin_data_pb2.SessionEndInfo(status=_SESSION_STATUS[record.status], end_time_secs=end_timestamp)
    end_metadata = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_end_info=end_info))
    end_value = Summary.Value(tag=metadata.SESSION_END_INFO_TAG, metadata=end_metadata, tensor=metadata.NULL_TENSOR)
    yield Event(wall_time=end_timestamp, summary=Summary(value=[end_value]))
