"""The MNIST network, against a reference implementation."""

import pytest
import torch
from torch.nn import functional as F

from helpers.mnist import build_reference_network, create_trainer, load_reference_batch
from hpo_cli.mnist.data import load_split


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.2)])
def test_outputs_and_gradients_match_reference(precision, tolerance, dropout):
    network = create_trainer({"precision": precision}).net.cpu()
    reference = build_reference_network(network, dropout)
    inputs, labels = load_reference_batch("val", val_size=20)
    torch.manual_seed(1)
    logits = network(torch.tensor(load_split("val", val_size=20).images), dropout)
    torch.manual_seed(1)
    expected_logits = reference(inputs)
    assert (logits - expected_logits).norm() < tolerance / 10 * expected_logits.norm()

    F.cross_entropy(logits, labels).backward()
    F.cross_entropy(expected_logits, labels).backward()
    for weight, reference_weight in zip(network.parameters(), reference.parameters(), strict=True):
        gradient_error = (weight.grad.flatten() - reference_weight.grad.flatten()).norm()
        assert gradient_error < tolerance * reference_weight.grad.norm()
