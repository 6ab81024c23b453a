"""Header case and decimal separators in CSV files."""

import pytest

from hpo_cli.worker.errors import ManifestMismatchError
from hpo_cli.worker.metrics.formats import CsvParser

pytestmark = pytest.mark.quick


def parse_csv(text, **options):
    parser = CsvParser("val_loss", **options)
    return [*parser.parse_chunk(text.encode()), *parser.parse_chunk(b"")]


def test_header_case_does_not_matter():
    records = parse_csv("Epoch,Val_Loss\n1,0.5\nEpoch,Val_Loss\n", other_names=["epoch"])
    assert records == [{"epoch": "1", "val_loss": "0.5"}]


def test_exact_header_takes_precedence():
    assert parse_csv("VAL_LOSS,val_loss\n9,0.5")[0]["val_loss"] == "0.5"


@pytest.mark.parametrize("rows", ["0,1;1.200", "1;1.200\n2;0,5", "1;0,5\n2;1.200"])
@pytest.mark.parametrize("options", [{"other_names": []}, {"ignore_case": True}], ids=["metrics", "warm start"])
def test_point_beside_decimal_commas_is_refused(rows, options):
    with pytest.raises(ManifestMismatchError, match=r"1\.200 beside decimal commas.* as 1200 or as 1,200"):
        parse_csv(f"x;val_loss\n{rows}", **options)


@pytest.mark.parametrize(
    ("row", "expected"), [("0,1;0.125", "0.125"), ("0.1;1.200", "1.200"), ("1.200;0,5", "0.5"), ("1;1.200,5", "1200.5")]
)
def test_unambiguous_separators_are_read(row, expected):
    assert parse_csv(f"x;val_loss\n{row}", other_names=[])[0]["val_loss"] == expected
