"""A large checkpoint is read once, and damage in it still falls back."""

import re

import pytest

from resumer.rundir import files
from tests.support import ranks

SIZE = 68 * 1024**2
SCRIPT = f"""
import hashlib, os, sys, torch, resumer
from resumer.checkpoint.format.rankfile import RankFile

def counting(file, groups, read=RankFile.read):
    read(file, (sizes.extend(block.size for block, _ in group) or group for group in groups))

RankFile.read, sizes = counting, []
attempt = int(os.path.basename(os.environ.get("RESUMER_ATTEMPT", "0")))
run = resumer.start(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(model.parameters())
ballast = torch.zeros({SIZE // 4})
run.track(model=model, optimizer=optimizer, ballast=ballast)
run.ignore("sizes", "attempt")
try:
    for epoch in run.epochs(2):
        model.module.bias.data += 1
        for batch in run.batches(range(4)):
            print("read", sum(sizes))
            model(torch.randn(2, 4)).sum().backward()
            if (attempt, run.step, run.rank) == (2, 7, 1):
                with open(run.dir / "checkpoints/step-000000006/rank-00001.safetensors", "r+b") as file:
                    file.seek(10**7), file.write(b"damage")
            if (attempt, run.step, run.rank) in ((1, 4, 1), (2, 7, 1)):
                os.kill(os.getpid(), 9)
            optimizer.step(), optimizer.zero_grad()
            ballast[1::1024] += model.module.bias[0].item()
finally:
    print("digest", hashlib.sha1(ballast.numpy()).hexdigest())
"""


@pytest.mark.long
def test_it_is_read_once_and_damage_costs_a_restart_but_no_retry(project):
    (project.folder / "large.py").write_text(SCRIPT)
    saving = {"every": "3 steps", "background": False}
    project.job(script="large.py", retries=1, checkpoint=saving).submit()

    def log(attempt):
        return files.tail(project.run.attempt(attempt).path / "rank-00001.log")

    status = project.status()
    assert [each["reason"] for each in status["attempts"]] == ["crashed"] * 3 + ["completed"]
    assert "step-000000006 is damaged: rank-00001.safetensors" in status["attempts"][2]["error"]
    assert "digest" not in log(3), "the script must not see the damaged bytes"
    assert (status["attempts"][3]["start_step"], status["exact"]) == (3, True)
    assert list(project.run.checkpoints.glob("damaged-step-000000006*"))
    once, checked_first = (int(re.search(r"read (\d+)", log(attempt))[1]) for attempt in (2, 4))
    assert SIZE < once < 1.01 * SIZE < checked_first
    calm = ranks.launch(project.folder / "large.py")
    assert re.search(r"digest \w+", calm.logs[1])[0] in log(4)
