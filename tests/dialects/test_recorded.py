"""Tools too heavy to install, against what the scripts in `recorded/` saw them do."""

import pytest
import torch
from dialects.toy import Toy, assert_same, cases, load, recorded, train


def each(*dialects):
    return [(dialect, name) for dialect in dialects for name in cases(dialect)]


@pytest.mark.parametrize(("dialect", "name"), each("espnet1", "espnet2", "torchtune"))
def test_trains_as_the_tool_did(dialect, name):
    assert_same(train(load(cases(dialect)[name])), recorded(dialect)[name])


@pytest.mark.parametrize(("dialect", "name"), each("deepspeed", "huggingface_deepspeed"))
def test_trains_as_deepspeed_did_in_float32(dialect, name):
    ours = train(load(cases(dialect)[name]), Toy(torch.float32))
    assert_same(ours, recorded(dialect)[name], rtol=1e-9, atol=2e-5)
