"""The GPUs that the tests have, and the ways to put ranks on them."""

import os

import torch

MOCK = bool(os.environ.get("MOCK_CUDA"))
GPUS = int(os.environ["MOCK_CUDA"]) if MOCK else torch.cuda.device_count()

LAYOUTS = {
    "NCCL": (min(GPUS, 3), ""),
    "one GPU over gloo": (3, 'torch.distributed.init_process_group("gloo"); torch.cuda.set_device(0)'),
}
if not MOCK:  # With a host id each, NCCL takes the ranks for three nodes, and lets them share a GPU.
    LAYOUTS["three ranks over NCCL on one GPU"] = (
        3,
        'os.environ.update(NCCL_HOSTID=os.environ["RANK"], GROUP_RANK=os.environ["RANK"], LOCAL_RANK="0")',
    )
"""The number of ranks, and the lines that come before `resumer.start`."""

SET_UP = """
def start(width=160, **options):
    run = resumer.start(0, run_dir="run", **{"deterministic": True, "every": "2 steps", **options})
    assert run.device.type == "cuda"
    # Wide enough that weights are copied late, on the side stream.
    layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.1), nn.Linear(width, width), nn.Linear(width, 1)
    model = DDP(nn.Sequential(*layers).to(run.device))
    return run, model, torch.optim.AdamW(model.parameters(), 0.01, fused=True), batches()

def loop(run, model, optimizer, loader, epochs=2):
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(epochs):
        for x, y in run.batches(loader):
            train(run, model, optimizer, x.to(run.device), y.to(run.device))
    result(model)
"""
