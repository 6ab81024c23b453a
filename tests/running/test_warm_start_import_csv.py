"""Importing a source task from a CSV file."""

import pytest

from hpo_cli.core.errors import UsageError
from hpo_cli.manifest.schema import Manifest
from hpo_cli.running.warm_start_import import import_source_tasks

pytestmark = pytest.mark.quick

SPACE = {"lr": {"min": 1e-4, "max": 0.5, "log": True}, "optimizer": {"values": ["sgd", "adam"]}}
PLAIN_CSV = "lr,optimizer,loss\n0.01,adam,0.25\n0.1,sgd,0.5\n"
CSV_BY_DIALECT = {
    "plain": PLAIN_CSV,
    "excel": "\ufeff" + PLAIN_CSV.replace(",", ";").replace("\n", "\r\n;;\r\n"),
    "quoted": PLAIN_CSV.replace("lr,optimizer,loss", '"LR", Optimizer ,Loss').replace("0.25", '"0.25"').rstrip(),
    "decimal-comma": "lr;optimizer;loss\n0,01;adam;0,25\n0,1;sgd;0,5\n",
    "optuna": (
        "number,value_loss,params_lr,params_optimizer,state\n"
        "0,0.25,0.01,adam,COMPLETE\n1,0.1,0.2,sgd,PRUNED\n2,.5,.1,sgd,COMPLETE\n"
    ),
    "ray": "loss,done,config/lr,config/train_loop_config/optimizer\n0.25,True,0.01,adam\n0.5,True,0.1,sgd\n",
    "wandb": (
        "Name,State,lr,optimizer,loss\n"
        "a,finished,0.01,adam,0.25\nb,crashed,0.2,sgd,0.1\nc,killed,0.3,sgd,0.1\nd,finished,0.1,sgd,0.5\n"
    ),
    "hpo": (
        "trial,status,value,params.lr,params.optimizer,error\n"
        '0,completed,0.25,0.01,adam,"a\nb"\n1,completed,0.5,0.1,sgd,\n'
    ),
}


def import_csv(directory, text):
    (directory / "old.csv").write_bytes(text.encode())
    manifest = Manifest(search_space=SPACE, objective={"metric": "loss"}, warm_start=["old.csv"])
    return import_source_tasks(manifest, directory)[0].results


@pytest.mark.parametrize("dialect", CSV_BY_DIALECT)
def test_csv_dialects_import_identically(tmp_path, dialect):
    expected = [({"lr": 0.01, "optimizer": "adam"}, 0.25), ({"lr": 0.1, "optimizer": "sgd"}, 0.5)]
    assert import_csv(tmp_path, CSV_BY_DIALECT[dialect]) == expected


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        (PLAIN_CSV.replace("0.5", "good"), "row 2 has 'good'"),
        (PLAIN_CSV.replace("0.5", "1 234.5"), "row 2 has '1 234.5'"),
        (PLAIN_CSV.replace("0.01", "0\uff0e01"), "row 1 has .* for lr"),
        (PLAIN_CSV.replace("loss", "score"), "no rows under a column named loss"),
        ("number,value,params_lr\n0,0.5,0.1\n1,0.7,0.2\n", "rename the column to value_minimize or value_maximize"),
        ("width,loss\n3,0.5\n", "any of the parameters lr, optimizer"),
    ],
)
def test_invalid_csv_error_names_cause(tmp_path, text, message_pattern):
    with pytest.raises(UsageError, match=message_pattern):
        import_csv(tmp_path, text)


@pytest.mark.parametrize("column", ["value", "value_score"])
@pytest.mark.parametrize("slope", [1, -1])
def test_optuna_direction_is_inferred_from_trend(tmp_path, column, slope):
    rows = "".join(f"{number},{slope * number},{(number + 1) / 100}\n" for number in range(20))
    best_params, _ = import_csv(tmp_path, f"number,{column},params_lr\n{rows}")[0]
    assert best_params == {"lr": 0.2}


@pytest.mark.parametrize(("column", "expected_lr"), [("value_minimize", 0.1), ("value_maximize", 0.2)])
def test_optuna_direction_is_read_from_column_name(tmp_path, column, expected_lr):
    best_params, _ = import_csv(tmp_path, f"number,{column},params_lr\n0,0.5,0.1\n1,0.7,0.2\n")[0]
    assert best_params == {"lr": expected_lr}
