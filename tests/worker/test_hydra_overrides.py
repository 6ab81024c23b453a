"""Quoting the values that placeholders put into Hydra overrides."""

import pytest

from hpo_cli.worker.hydra_overrides import runs_hydra_script
from hpo_cli.worker.template import expand_arguments

pytestmark = pytest.mark.quick

PATH = "/data/lr=0.1, (copy)/Zoë's"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("hydra.run.dir={trial_dir}", PATH),
        ("output={trial_dir}/model-{width}.pt", f"{PATH}/model-8.pt"),
        ("+name={name}", "a,b"),
        ("++names=[{name},{version}]", ["a,b", "1e5"]),
        ("name='{name}'", "a,b"),
        ("width={width}", 8),
        ("rate=1e-{width}", 1e-8),
        ("resume={load_dir}", ""),
    ],
)
def test_hydra_parses_value_unchanged(template, expected):
    parser = pytest.importorskip("hydra.core.override_parser.overrides_parser").OverridesParser.create()
    params = {"name": "a,b", "version": "1e5", "width": 8}
    arguments = expand_arguments([template], params, {"trial_dir": PATH, "load_dir": ""}, {}, is_hydra=True)
    assert parser.parse_overrides(arguments)[0].value() == expected


def test_argument_of_other_command_is_not_quoted():
    assert expand_arguments(["name={name}"], {"name": "a,b"}, {}, {}) == ["name=a,b"]


@pytest.mark.parametrize(("source", "expected"), [("import hydra\n", True), ("import hydrate\n", False)])
def test_script_is_recognized_by_import(tmp_path, source, expected):
    (tmp_path / "train.py").write_text(source)
    assert runs_hydra_script(["python", "train.py"], str(tmp_path)) is expected
