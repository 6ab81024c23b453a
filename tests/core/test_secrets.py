"""Masking keys, tokens and passwords."""

import json
import stat
from urllib.parse import quote_plus

import pytest

import hpo_cli
from hpo_cli.core.errors import HpoError
from hpo_cli.core.secret_detection import find_secrets
from hpo_cli.core.secrets import find_manifest_secrets, mask_params, mask_secrets, register_manifest, register_secrets


@pytest.mark.parametrize(
    "text",
    [
        "WANDB_API_KEY=SECRET123",
        "--hf-token=SECRET123",
        "--password SECRET123",
        '{"api_key": "SECRET123"}',
        "db.secret=SECRET123",
        "postgres://me:SECRET123@host/db",
        "Authorization: Bearer SECRET123",
        "login hf_SECRET123abcdefghijk",
        "PGPASSWORD=SECRET123 psql",
        "DB_PASS=SECRET123",
        "AWS_ACCESS_KEY=/SECRET123/abc+xyz",
        "--wandb_key=0a1bSECRET2c3d4e5f",
        "{'accessToken': 'SECRET 123'}",
        "['--api-key', 'SECRET123']",
        "password: SECRET123",
        "https://SECRET1a2b3c@example.invalid/repo.git",
        "redis://:SECRET@1/2@host",
        "postgres://me:a@SECRET@host/db",
        "--url=https://host/data?page=2&token=SECRET123",
        "https://host/blob?sv=2020&sig=SECRET1a%2Bb",
        "Server=host;Pwd=SECRET1a2b;",
        "Authorization: Basic SECRET123==",
    ],
)
def test_secret_is_masked(text):
    masked = mask_secrets(text)
    assert "SECRET" not in masked
    assert "***" in masked


@pytest.mark.parametrize(
    "text",
    [
        "--max_tokens=512",
        "--token=512 --use_password=1 pass=1000",
        "--tokenizer=gpt2",
        "--pad_token=<pad>",
        "--metric_key=loss",
        "unknown key: lr",
        "--token={x}",
        "--monitor_key=val_loss --image_key pixel_values --target_key=SalePrice --score_key=eval/mAP50",
        "--monitor_key=val_f1score --sort_key=rouge2L",
        "--instance_token=sks --use_auth_token=True --token_file=/etc/hf/token",
        "loss_per_token=0.123456789 pass=0.53125001",
        "trial.env.HF_TOKEN: expected a string",
        "https://host:8080/a@b git+ssh://git@host/repo",
        "hf_hub_download_with_retries()",
    ],
)
def test_similar_name_is_not_masked(text):
    assert mask_secrets(text) == text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ANYTHING", "Zq81xv0Lp3"),
        ("DB_LOGIN", "swordfish"),
        ("DB_PASS", "12345678"),
        ("DB_PASS", "$ecret123"),
        ("STORAGE", "/K7MDENG1x/bPxRfi9CYz"),
        ("MODEL_LICENSE", "a81f0c9d2b7e4f6a"),
        ("NOTIFY", "https://hooks.invalid/services/T0A1B2/x9Y8z7W6v5"),
    ],
)
def test_variable_is_secret_by_default(name, value):
    assert value in find_manifest_secrets({"trial": {"env": {name: value}}})


@pytest.mark.parametrize(
    "assignment",
    [
        "SEED=12345678",
        "TOKENIZERS_PARALLELISM=false",
        "CUDA_VISIBLE_DEVICES=0,1,2,3",
        "CUBLAS_WORKSPACE_CONFIG=:4096:8",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        "CUDA_VISIBLE_DEVICES=GPU-8a1b2c3d-4e5f-6a7b-8c9d-0e1f2a3b4c5d",
        "NCCL_SOCKET_IFNAME=^docker0,lo",
        "BUCKET=s3://team-7f3a9c/data",
        "WANDB_MODE=offline",
        "WANDB_PROJECT=image-classifier",
        "DATA=/scratch/u81x2/cifar10",
        "INPUT=data/train.csv",
        "OUTPUT={trial_dir}/checkpoints",
        "API_TOKEN={token}",
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/keys/account.json",
        "TRACKING=http://localhost:5000",
        "MONITOR_KEY=val_loss",
    ],
)
def test_harmless_variable_is_not_secret(assignment):
    name, value = assignment.split("=")
    assert find_manifest_secrets({"trial": {"env": {name: value}}, "objective": {"metric": "val_loss"}}) == []


@pytest.mark.parametrize("option", ["-u alice:{}", "--user='alice:{}'"])
def test_curl_password_is_detected(option):
    assert find_secrets(f"curl -s {option.format('hunter22')} example.org") == ["hunter22"]
    assert find_secrets(f"docker run {option.format('staff')} image") == []


@pytest.mark.parametrize("name", ["PGPASSWORD", "DB_PASS", "--password"])
def test_short_numeric_password_is_masked(name):
    assert mask_secrets(f"{name}=4821") == f"{name}=***"


def test_only_credentials_of_url_variable_are_secret():
    assert find_manifest_secrets({"trial": {"env": {"DB": "postgres://me:hunter2@host/db"}}}) == ["hunter2"]


@pytest.mark.parametrize("encode", [str, quote_plus, json.dumps, repr, lambda secret: secret[:12]])
def test_registered_secret_is_masked_when_encoded_or_truncated(encode):
    secret = 'Zq81x/v+0"Lp3\\k9 w7'
    register_secrets([secret])
    assert mask_secrets(f"got {encode(secret)}").replace('"', "").replace("'", "") == "got ***"


def test_short_secret_is_not_masked_inside_number():
    register_secrets(["123456"])
    assert mask_secrets("123456 0.123456 91234567") == "*** 0.123456 91234567"


def test_inherited_variable_does_not_mask_metric_name(monkeypatch):
    monkeypatch.setenv("METRIC_KEY", "val_loss")
    register_manifest({"objective": {"metric": "val_loss"}})
    assert mask_secrets("val_loss 0.5") == "val_loss 0.5"


def test_params_are_masked_by_name():
    params = {"api_key": "abcdefgh", "sort_key": "length", "pad_token": "[PAD]", "lr": 0.1}
    assert mask_params(params) == params | {"api_key": "***"}


@pytest.fixture
def run_with_secrets(project):
    """A run with secrets in its command and environment, which one trial's exception contains."""
    source = "import os, sys\nassert sys.argv[3] == '--x=0', (os.environ['MY_TOKEN'], sys.argv[2])\nprint('loss=1')"
    trial = {"command": "python train.py --api-key SECRET111 {args}", "env": {"MY_TOKEN": "SECRET222"}}
    project.run_experiment(source, trial=trial, search_space={"x": {"values": [0, 1]}})


@pytest.mark.extended
def test_secrets_appear_in_no_output(project, run_with_secrets):
    commands = ["validate hpo.yaml", "replay run", "report run", "report run --json", "report run --csv"]
    processes = [project.last_process, *(project.run_cli(*command.split()) for command in commands)]
    output = "".join(process.stdout + process.stderr for process in processes)
    output += (project.path / "run/report.html").read_text()
    assert "SECRET111" not in output
    assert "SECRET222" not in output
    assert "--api-key ***" in output


@pytest.mark.extended
def test_run_with_secrets_is_owner_only(project, run_with_secrets):
    for name in ("run", "run/journal.jsonl", "run/hpo-run.json"):
        assert not (project.path / name).stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


@pytest.mark.extended
def test_masked_variable_that_is_no_credential_cannot_change_within_run(project):
    trial = {"function": "train.py:objective", "env": {"BACKBONE": "wide_resnet"}}
    project.run_experiment("def objective(params): return params['x']", trial=trial)
    assert (
        "cannot change" in project.run_cli("run", "run", "--set", "trial.env.BACKBONE=deep_resnet", exit_code=2).stderr
    )


@pytest.mark.extended
def test_inherited_token_is_masked_after_it_leaves_environment(project, monkeypatch):
    source = """
        import os, sys
        print("calling", os.environ["SERVICE_TOKEN"], os.environ["LICENSE"])
        if sys.argv[1] == "--x=1":
            sys.exit("x" * 280 + os.environ["SERVICE_TOKEN"])
        print("loss=1")
    """
    trial = {"command": "python train.py {args}", "env": {"LICENSE": "SECRET444"}}
    monkeypatch.setenv("SERVICE_TOKEN", "SECRET333a1b2c3d4e5f6g7h8i9")
    project.run_experiment(source, trial=trial, search_space={"x": {"values": [0, 1]}})
    output = project.last_process.stdout + project.last_process.stderr
    monkeypatch.delenv("SERVICE_TOKEN")
    output += project.run_cli("report", "run").stdout + project.run_cli("report", "run", "--json").stdout
    page = (project.path / "run/report.html").read_text()
    assert "calling *** ***" in page
    assert "SECRET" not in output + page
    assert not any("SECRET333" in path.read_text() for path in (project.path / "run").glob("*.json*"))
    assert stat.S_IMODE((project.path / "run/secret-fingerprints.json").stat().st_mode) == 0o600


@pytest.mark.extended
def test_files_that_may_hold_a_secret_are_owner_only(project, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "SECRET333a1b2c3d4e5f6g7h8i9")
    project.write_file("config.yaml", "x: 0.5")
    trial = {"command": "sh train.py {config_file}", "config": "config.yaml"}
    project.run_experiment("echo $SERVICE_TOKEN; echo loss=1", trial=trial, training={"max_trials": 1})
    directory = project.path / "run/trials/0"
    for path in (directory, directory / "output.log", *directory.glob("*.yaml")):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


@pytest.mark.extended
def test_generated_manifest_with_secret_is_owner_only(project):
    project.write_file("train.py", "LR = 0.01\nprint(f'val_loss={LR}')")
    process = project.run_cli("init", "--", "python", "train.py", "--api-key", "SECRET666a1b2")
    assert "SECRET666" not in process.stdout + process.stderr
    assert stat.S_IMODE((project.path / "hpo.yaml").stat().st_mode) == 0o600


def test_python_error_is_masked(tmp_path):
    manifest = {"trial": {"command": "SECRET555x {args}", "env": {"LICENSE": "SECRET555x"}, "timeout": "SECRET555x"}}
    with pytest.raises(HpoError) as error:
        hpo_cli.run(manifest, tmp_path / "run")
    assert "SECRET" not in str(error.value)


@pytest.mark.extended
def test_run_continues_with_rotated_secret(project, run_with_secrets):
    project.run_cli("run", "run", "--set", "trial.env.MY_TOKEN=ROTATED333")
