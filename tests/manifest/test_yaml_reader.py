"""Reading YAML."""

import pytest

from helpers.manifests import build_space_yaml, load_yaml_text
from helpers.project import replace_text
from hpo_cli import UsageError
from hpo_cli.manifest.loading import load_manifest_file

pytestmark = pytest.mark.quick


def quote_numbers(text):
    for number, quoted in (("1e-4", '"1e-4"'), (": 5", ": '5'"), ("0.01", '"0.01"')):
        text = replace_text(text, number, quoted)
    return text


ENCODER_BY_VARIANT = {
    "crlf": lambda text: replace_text(text, "\n", "\r\n").encode(),
    "utf-8-bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "letter-case": lambda text: replace_text(replace_text(text, "minimize", "Minimize"), "true", "TRUE").encode(),
    "quoted-numbers": lambda text: quote_numbers(text).encode(),
    "document-markers": lambda text: f"---\n{text}\n\n...\n".encode(),
}


def test_scalars_follow_yaml_1_2(project):
    text = build_space_yaml("p: {values: [1e-4, off, 010, 6_000_000, 'true', True, ~, 1:30, 2024-01-02]}")
    values = load_yaml_text(project, text).manifest.space["p"].values
    assert repr(values) == repr((1e-4, "off", 10, 6_000_000, "true", True, None, "1:30", "2024-01-02"))


def test_duplicate_key_is_rejected(project):
    with pytest.raises(UsageError, match=r"m.yaml:6: search_space.p: is repeated \(also on line 5\)"):
        load_yaml_text(project, build_space_yaml("p: {values: [1]}\n  p: {values: [2]}"))


@pytest.mark.parametrize("variant", ENCODER_BY_VARIANT)
def test_file_variants_load_identically(project, variant):
    text = build_space_yaml("p: {min: 1e-4, max: 1.0, log: true, default: 0.01}")
    expected = load_yaml_text(project, text).manifest.to_dict()
    path = project.path / "m.yaml"
    path.write_bytes(ENCODER_BY_VARIANT[variant](text))
    assert load_manifest_file(path).manifest.to_dict() == expected


def test_aliases_and_merges_are_independent_copies(project):
    text = build_space_yaml("a: &r {min: 0.0, max: 1.0}\n  b: {<<: *r, max: 2.0}\n  c: *r")
    space = load_yaml_text(project, text, "search_space.c.max=3.0").manifest.space
    assert [parameter.high for parameter in space.parameters] == [1, 2, 3]
