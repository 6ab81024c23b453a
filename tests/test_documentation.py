"""The manifests, links and commands in the README and docs/ work as written."""

import json
import re
import shutil
import subprocess

import pytest
import typer.main
import yaml

from helpers.project import QUADRATIC_SOURCE, REPOSITORY_ROOT, replace_text
from hpo_cli.cli.app import app
from hpo_cli.manifest.json_schema import render_json_schema
from hpo_cli.manifest.loading import load_manifest_file

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGES = [REPOSITORY_ROOT / "README.md", REPOSITORY_ROOT / "CHANGELOG.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def find_anchors(page):
    """Return the URL fragments that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_line_labels(output):
    """Return the labels that start lines of `output`, such as `Winner:`, which do not vary between runs."""
    pattern = r"^(?:Winner|Gain|Evidence|Dry run|Full report|Next|objective|search_space):"
    return set(re.findall(pattern, output, re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manifests_load_without_warnings(project, page):
    for name in ("train.py", "config.yaml"):
        project.write_file(name, "")
    for block in find_code_blocks(page, "yaml"):
        is_github_workflow = "runs-on:" in block
        if not is_github_workflow:
            assert not load_manifest_file(project.write_file("hpo.yaml", block)).warnings


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            assert anchor in find_anchors(target), f"{link}#{anchor}"


def test_manifest_reference_covers_schema():
    schema_text = render_json_schema()
    schema = json.loads(schema_text)
    reference = (DOCS_DIRECTORY / "manifest.md").read_text()
    keys = {key for model in (schema, *schema["$defs"].values()) for key in model["properties"]}
    enums = re.findall(r'"enum": (\[.*?\])', schema_text, re.DOTALL)
    choices = {choice for enum in enums for choice in json.loads(enum)}
    assert {name for name in keys | choices if f"`{name}`" not in reference} == set()
    assert set(re.findall(r"^\| `(\w+)` \|", reference, re.MULTILINE)) <= keys


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_options_exist(page):
    commands = typer.main.get_command(app).commands
    invocations = re.findall(r"(?:`|^|^\$ |exec )hpo ([a-z]+)([^`#\n]*)", page.read_text(), re.MULTILINE)
    for name, arguments in invocations:
        options = set(re.findall(r" (--[a-z][\w-]*)", arguments.partition(" -- ")[0]))
        assert options <= {option for parameter in commands[name].params for option in parameter.opts}, name


@pytest.mark.slow
def test_tutorial_commands_improve_model(project):
    shutil.copy(REPOSITORY_ROOT / "examples/tutorial/train.py", project.path)
    transcript = "".join(find_code_blocks(DOCS_DIRECTORY / "tutorial.md", "console"))
    for command, documented_output in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", transcript, re.MULTILINE):
        arguments = ["bash", "-eo", "pipefail", "-c", command]
        process = subprocess.run(arguments, cwd=project.path, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        assert find_line_labels(documented_output) <= find_line_labels(process.stdout + process.stderr), command
    result = project.load_result("runs/hpo-1")
    assert result.best.confirm.mean < result.baseline.value
    assert "epoch 100" in process.stdout
    assert (project.path / "final/model.npz").exists()


@pytest.mark.slow
def test_ci_job_fails_on_regression(project):
    workflow = next(block for block in find_code_blocks(DOCS_DIRECTORY / "runs.md", "yaml") if block.startswith("on: "))
    steps = yaml.safe_load(workflow)["jobs"]["tune"]["steps"]
    command = next(step["run"] for step in steps if step.get("run", "").startswith("hpo"))
    regressed_source = replace_text(QUADRATIC_SOURCE, "** 2", "** 2 + 1")
    for source, exit_code in ((QUADRATIC_SOURCE, 0), (regressed_source, 1)):
        project.write_experiment(f"print('noise')\n{source}", resources={"backend": "inline"})
        shutil.rmtree(project.path / "runs", ignore_errors=True)
        process = subprocess.run(command, shell=True, cwd=project.path, capture_output=True, text=True)
        assert process.returncode == exit_code, process.stderr
        assert ("was not reached" in process.stderr) == bool(exit_code), process.stderr
        assert json.loads((project.path / "result.json").read_text())["status"] == "finished"
    assert "needs a target" in project.run_cli("run", "hpo.yaml", "--require-target", exit_code=2).stderr
