"""The CUDA and NCCL path, with one rank per device. With fewer than three, the order of reduction is not tested."""

import pytest
import torch

from tests.support import toy

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"scaler": True, "overflow": 3, "clip": True},
        {"bf16": "autocast", "batchnorm": True},
        {"logical": 8, "length": 96},
    ],
)
def test_stops_and_background_saves_change_nothing(project, case):
    count = min(torch.cuda.device_count(), 4)
    # Wide enough that weights are copied late, on the side stream.
    case = {**case, "width": 512, "start": {"deterministic": True}}
    shape = {"gpus_per_node": count, "procs_per_node": count, "logical_ranks": case.get("logical")}
    project.job(case, checkpoint={"every": "never"}, name="calm", **shape).submit()
    project.job({**case, "stop": [2], "kill": [6]}, checkpoint={"every": "2 steps"}, **shape).submit()
    assert project.reasons() == ["preempted", "crashed", "completed"]
    assert "was not saved" not in project.resumer("logs", "job").stdout
    assert toy.outcome(project.run.path) == toy.outcome(project.folder / "runs/calm")
