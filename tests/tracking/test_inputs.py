"""Whatever a trial reads is an input, and only a real change to one makes its result outdated."""

import os

import pytest

from helpers.project import wait_until
from helpers.tracking import SHELL_TRIAL, count_events, run_script, under_both_mechanisms, write_script
from hpo_cli.tracking.fingerprints import MAX_HASHED_BYTES, are_equivalent, compute_content_fingerprint


def count_outdated_after_continuing(project):
    """Continue the run, and return how many times it has found a changed input."""
    project.run_cli("run", "run")
    return count_events(project, "edit")


@under_both_mechanisms
@pytest.mark.extended
def test_data_outside_the_project_is_an_input(project):
    project.write_file("../data/offset.csv", "0")
    run_script(project, "print('loss:', x + float(Path('../data/offset.csv').read_text()))")
    project.write_file("../data/offset.csv", "1")
    assert count_outdated_after_continuing(project) == 1
    assert project.load_result().best.value >= 1


@pytest.mark.extended
def test_module_behind_a_wrapper_is_an_input(project):
    project.write_file("src/model.py", "OFFSET = 0")
    project.write_file("main.py", "import model, sys; print('loss:', model.OFFSET + float(sys.argv[1]))")
    body = "unset PYTHONDONTWRITEBYTECODE; PYTHONPATH=src python -S main.py $1"
    run_script(project, body, header="", trial=SHELL_TRIAL)
    project.write_file("src/model.py", "OFFSET = 1.0")
    assert count_outdated_after_continuing(project) == 1
    assert project.load_result().best.value >= 1


@pytest.mark.extended
def test_repointed_symlink_is_a_change(project):
    project.write_file("v1/offset", "0")
    project.write_file("v2/offset", "1")
    (project.path / "data").symlink_to("v1")
    run_script(project, 'echo "loss: $(cat data/offset)"', header="", trial=SHELL_TRIAL, trial_count=1)
    (project.path / "data").unlink()
    (project.path / "data").symlink_to("v2")
    assert count_outdated_after_continuing(project) == 1


@pytest.mark.extended
def test_comment_and_touch_are_no_change(project):
    data_path = project.write_file("data.csv", "1")
    run_script(project, "Path('data.csv').read_text(); print('loss:', x)")
    write_script(project, '# A comment.\nPath("data.csv").read_text()\nprint(\n    "loss:",\n    x,\n)\n')
    os.utime(data_path, (1, 1))
    assert count_outdated_after_continuing(project) == 0


@under_both_mechanisms
@pytest.mark.extended
def test_own_output_is_no_change(project):
    project.write_file("best.txt", "0.6")
    project.write_file("model.pt", "original")
    body = """
if x < float(Path("best.txt").read_text()): Path("best.txt").write_text(str(x))
Path("model.pt").write_text(str(x)); print("loss:", Path("model.pt").read_text())
"""
    run_script(project, body, trial_count=6, worker_count=2)
    project.write_file("model.pt", "trained by hand")
    assert count_outdated_after_continuing(project) == 0


@pytest.mark.parametrize(("reads_before_edit", "expected_reruns"), [(True, 2), (False, 1)])
@pytest.mark.extended
def test_trial_is_attributed_the_version_that_it_read(project, reads_before_edit, expected_reruns):
    project.write_file("offset.csv", "0")
    read = "offset = float(Path('offset.csv').read_text())\n"
    wait = """
if os.environ["HPO_TRIAL_DIR"].endswith("/1"):
    Path("run/waiting").touch()
    while not os.path.exists("gate"): time.sleep(0.01)
"""
    write_script(project, (read + wait if reads_before_edit else wait + read) + "print('loss:', x + offset)", 2)
    runner = project.start_cli()
    wait_until((project.path / "run/waiting").exists)
    project.write_file("offset.csv", "1.0")
    project.write_file("gate", "")
    assert runner.wait(60) == 0
    assert count_events(project, "end") == 2 + expected_reruns


@pytest.mark.extended
def test_large_file_is_compared_by_size_and_time(project):
    path = project.write_file("data.bin", "")
    os.truncate(path, MAX_HASHED_BYTES + 1)
    run_script(project, "open('data.bin').close(); print('loss:', x)", trial_count=1)
    os.utime(path, (1, 1))
    assert count_outdated_after_continuing(project) == 1


@pytest.mark.parametrize(
    ("directory_count", "file_count", "changed_path"),
    [(1, 3, "data/0/new.txt"), (1, 80, "data/0/7.txt"), (120, 1, "data/77/0.txt")],
    ids=["added file", "many files", "many directories"],
)
@pytest.mark.extended
def test_data_set_is_one_input(project, directory_count, file_count, changed_path):
    for directory in range(directory_count):
        for index in range(file_count):
            project.write_file(f"data/{directory}/{index}.txt", "old")
    run_script(project, 'cat data/*/*.txt >/dev/null; echo "loss: $1"', header="", trial=SHELL_TRIAL, trial_count=1)
    assert (project.path / "run/journal.jsonl").read_text().count(".txt") == 1
    project.write_file("data/0/notes.md", "unrelated")
    assert count_outdated_after_continuing(project) == 0
    project.write_file(changed_path, "changed")
    assert count_outdated_after_continuing(project) == 1


@pytest.mark.extended
def test_later_trial_records_data_set_and_its_own_file(project):
    for name in (*(f"data/{index}.txt" for index in range(60)), "labels-1.csv", "labels-2.csv"):
        project.write_file(name, "0")
    body = """
for index in range(10_020): os.close(os.open(f"data/{index % 60}.txt", os.O_RDONLY))
print("loss:", x + float(Path(f"labels-{x:.0f}.csv").read_text()))
"""
    run_script(project, body, trial_count=2, engine="grid", search_space={"x": {"values": [1, 2]}})
    last_x = project.load_result().trials[1].params["x"]
    project.write_file(f"labels-{last_x}.csv", "10")
    project.run_cli("run", "run")
    assert project.load_result().trials[1].value == last_x + 10
    assert count_events(project, "end") == 3
    project.write_file("data/7.txt", "changed")
    project.run_cli("run", "run")
    assert count_events(project, "end") == 5


@pytest.mark.parametrize(
    ("edited_source", "is_equivalent"),
    [
        (b'def f(a):\n    """New words."""\n    return (\n        a + 1  # Why.\n    )\n', True),
        (b"def f(a):\n    'Old words.'\n    return a + 2\n", False),
        (b"def f(a):\n    'Old words.'\n    return a + 1.0\n", False),
        (b"def f(a:\n", False),
    ],
)
def test_python_fingerprint_ignores_only_layout(edited_source, is_equivalent):
    original = compute_content_fingerprint("a.py", b"def f(a):\n    'Old words.'\n    return a + 1\n")
    assert are_equivalent(original, compute_content_fingerprint("a.py", edited_source)) == is_equivalent


def test_docstring_counts_where_it_is_used():
    fingerprints = [compute_content_fingerprint("a.py", b"'lr: %d'\nparse(__doc__)" % value) for value in (1, 2)]
    assert not are_equivalent(*fingerprints)
