"""A property test: random file operations, beside a user who edits other files, with kills."""

import os
import random
import threading
import time

import pytest

from helpers.commands import assert_values_equal_param
from helpers.project import wait_until
from helpers.tracking import count_events, write_script

SEED_COUNT = int(os.environ.get("HPO_PROPERTY_SEEDS", "2"))
TRIAL_COUNT = 8
SHARED_NAMES = ("user-a", "user-b", "new-a", "new-b", "../outside", "out/new-c")
# A trial reports its own x only if every read gives what it would in a private copy of the original project.
TRIAL_BODY = """
import random
rng = random.Random(x)
expected = {"user-a": "A", "user-b": "B", "../outside": "O"}
is_isolated = True
for action, name, other_name in OPERATIONS:
    if rng.random() < 0.2:
        continue
    time.sleep(rng.random() * 0.01)
    if name.startswith("out/") or other_name.startswith("out/"):
        os.makedirs("out", exist_ok=True)
    if action == "write":
        Path(name).write_text(f"<{x}>"); expected[name] = f"<{x}>"
    elif action == "append":
        with open(name, "a") as file: file.write(f"[{x}]")
        expected[name] = expected.get(name, "") + f"[{x}]"
    elif action == "update" and name in expected:
        with open(name, "r+") as file: file.write("U")
        expected[name] = "U" + expected[name][1:]
    elif action == "rename" and name in expected and name != other_name:
        os.replace(name, other_name); expected[other_name] = expected.pop(name)
    elif action == "delete" and name in expected:
        os.remove(name); del expected[name]
    elif action == "read":
        try: content = Path(name).read_text()
        except FileNotFoundError: content = None
        is_cache = name not in expected and "0." not in (content or "0.")  # It holds no trial's x.
        if content != expected.get(name) and not is_cache: is_isolated = False; print(name, content, expected.get(name))
print("loss:", x if is_isolated else -1)
"""


def edit_other_files(project, is_done, expected_contents):
    index = 0
    while not is_done.wait(0.005):
        name = f"notes-{index % 5}.txt"
        expected_contents[name] = f"edit {index}"
        project.write_file(name, expected_contents[name])
        index += 1


@pytest.mark.parametrize("project", ["seccomp", "audit"], indirect=True)
@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.extended
def test_no_byte_is_lost_and_every_value_is_own(project, seed):
    rng = random.Random(seed)
    actions = ["write", "write", "append", "update", "rename", "delete", "read", "read", "read"]
    names = rng.sample(SHARED_NAMES, rng.randint(2, len(SHARED_NAMES)))
    operations = [(rng.choice(actions), rng.choice(names), rng.choice(names)) for _ in range(rng.randint(4, 14))]
    originals = {"user-a": "A", "user-b": "B", "../outside": "O"}
    for name, content in originals.items():
        project.write_file(name, content)
    write_script(project, f"OPERATIONS = {operations}" + TRIAL_BODY, TRIAL_COUNT, worker_count=3, seed=seed)

    is_done, expected_notes = threading.Event(), {}
    editor = threading.Thread(target=edit_other_files, args=(project, is_done, expected_notes))
    editor.start()
    try:
        for result_count in sorted(rng.sample(range(1, TRIAL_COUNT - 1), 2)):
            runner = project.start_cli()
            journal_path = project.path / "run/journal.jsonl"
            wait_until(lambda: journal_path.exists() and count_events(project, "end") >= result_count, 60)  # noqa: B023
            time.sleep(rng.random() * 0.1)
            runner.kill()
            runner.wait()
        project.run_cli("run", "run")
    finally:
        is_done.set()
        editor.join()

    result = project.load_result()
    assert [trial.error for trial in result.trials] == [None] * TRIAL_COUNT
    assert_values_equal_param(result, "x")
    assert {name: (project.path / name).read_text() for name in expected_notes} == expected_notes
    # What trials only append to a user's file stays there, as in a log.
    assert {name: (project.path / name).read_text().partition("[")[0] for name in originals} == originals
