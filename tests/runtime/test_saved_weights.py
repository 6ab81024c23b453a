"""Whether a torch script returns to an earlier model is observed from what it saves and loads."""

import copy

import pytest
import torch

from hpo_cli.runtime.saved_weights import install_saved_weights_patches


@pytest.fixture
def records(monkeypatch, tmp_path):
    """Patch torch for one test, and provide the list of the trace's records."""
    for owner, name in (
        (torch, "save"),
        (torch.serialization, "save"),
        (torch.nn.Module, "load_state_dict"),
        (torch.nn.Module, "_save_to_state_dict"),
        (torch.nn.Parameter, "__deepcopy__"),
        (torch.optim.Optimizer, "add_param_group"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # This restores the original after the test.
    monkeypatch.chdir(tmp_path)
    records = []
    install_saved_weights_patches(lambda *record: records.append(record))
    return records


@pytest.mark.parametrize(
    ("after_best_epoch", "after_training", "expected"),
    [
        ("", "torch.save(model.state_dict(), 'model.pt')", False),
        ("torch.save(model, 'last.pt')", "torch.save(model, f='last.pt')", False),
        ("", "torch.save({'model': deepcopy(model), 'best_loss': 0.1}, 'last.pt')", False),
        ("", "torch.save(model.state_dict(), 'last.pt'); model.load_state_dict(torch.load('last.pt'))", False),
        ("best = deepcopy(model)", "torch.save([model, optimizer.state_dict()], 'last.pt')", False),
        ("torch.save(model.state_dict(), 'best.pt')", "model.load_state_dict(torch.load('best.pt'))", True),
        ("best = deepcopy(model)", "torch.save(best, 'model.pt')", True),
        ("best = deepcopy(model.state_dict())", "model.load_state_dict(best)", True),
        ("best = deepcopy(model)", "torch.save({'model': model, 'best_model': best}, 'model.pt')", True),
    ],
)
def test_earlier_weights_are_recorded_when_restored_or_saved(records, after_best_epoch, after_training, expected):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.load_state_dict(torch.nn.Linear(2, 1).state_dict())  # Pretrained weights are not a restored model.
    variables = {"torch": torch, "deepcopy": copy.deepcopy, "model": model, "optimizer": optimizer}
    for statement in (after_best_epoch, after_training):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        exec(statement, variables)
    assert bool(records) == expected
