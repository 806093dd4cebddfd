"""What only an accelerator would show, on a simulated one."""

import json

import pytest
import torch

from lightning_nanguard import replay
from tests.support.helpers import Net, run_python


@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs torch's Python back ends")
def test_one_stall_a_step_and_no_trace_on_the_simulated_device():
    result = json.loads(run_python("-m", "tests.support.on_simulated_device").stdout.splitlines()[-1])
    assert result["added"] == {"1": 8, "4": 2}  # eight batches, so eight or two optimizer steps
    skipped, rolled_back, unlucky = result["incidents"]
    for culprit in (skipped["culprit"], rolled_back["culprit"]):
        assert (culprit["module"], culprit["op"], culprit["rows"]) == ("root", "SqrtBackward0", [3])
    assert unlucky["culprit"]["op"] == "log"  # found only with the device's own RNG state
    assert replay(skipped["bundle"], Net()).culprit.op == "SqrtBackward0"
