"""Real runs end with the files of an uninterrupted one."""

import json
import shutil

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from tests.support import idioms, ranks

OUTPUTS = """
    import logging, safetensors.torch, shutil
    from torch.utils.tensorboard import SummaryWriter
    early = open(f"early-{os.environ['RANK']}.txt", "a")
    run, model, optimizer, loader = start(every="3 steps")
    if run.rank == 0:
        os.mkdir("out")
        board = SummaryWriter(f"out/board-{time.time_ns()}")
        board.add_text("set-up", "once")
        logging.getLogger("train").addHandler(logging.FileHandler("out/train.log", "w"))
    torch.distributed.barrier()
    assert not os.path.exists("out/latest.pt")
    shared = open("out/shared.txt", "a")
    for epoch in run.epochs(3):
        if run.rank == 0:
            os.mkdir(f"out/epoch-{epoch}")
            np.save(f"out/epoch-{epoch}/before.npy", model.module[0].bias.detach())
            board.add_scalar("epoch", epoch, run.step)
        for x, y in run.batches(loader):
            print(run.step, run.rank, file=shared)
            print(run.step, file=early)
            if run.rank == 0:
                logging.getLogger("train").warning("step %d", run.step)
                board.add_scalar("x", x.sum(), run.step)
                torch.save(model.state_dict(), "out/latest.pt")
                os.makedirs("out/draft")
                safetensors.torch.save_file(model.state_dict(), "out/draft/model.safetensors")
                os.rename("out/draft", f"out/step-{run.step}")
                shutil.rmtree(f"out/step-{run.step - 2}", ignore_errors=True)
            train(run, model, optimizer, x, y)
    result(model)
    if run.rank == 0: board.close()
"""


def outputs(folder):
    events = list(folder.glob("out/board-*/*"))
    loaded = [each for path in events for each in EventFileLoader(str(path)).Load()]
    scalars = sorted((each.step, str(each.summary)) for each in loaded if each.HasField("summary"))
    assert len(scalars) == 1 + 3 + 12
    paths = [path for path in [*folder.glob("out/**/*"), *folder.glob("early-*")] if path.is_file()]
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths if path not in events}
    return files | {"out/shared.txt": sorted(files["out/shared.txt"].splitlines())}, scalars


@pytest.mark.parametrize(("stops", "kills"), [([2, 10], [8]), ([], [2]), ([5], [6, 12])])
@pytest.mark.long(from_case=1)
def test_stops_and_kills_leave_the_files_of_an_undisturbed_run(tmp_path, stops, kills):
    calm, stopped = idioms.both(tmp_path, OUTPUTS, count=2, stops=stops, kills=kills)
    assert stopped.results == calm.results
    assert outputs(tmp_path / "stopped") == outputs(tmp_path / "calm")
    assert len(list(tmp_path.glob("stopped/out/board-*"))) == 1
    assert "The newer versions are in" in "".join(stopped.logs)
    assert not stopped.status.progress.inexact and "ignore" not in stopped.unrestored


GOES_BACK = """
    run, model, optimizer, loader = start(every="never")
    for step in run.steps(12):
        if step in (3, 7): run.save(wait=True)
        if step % 4 == 1: model.load_state_dict(torch.load("best.pt")) if step > 1 else None
        if step % 4 == 2: torch.save(model.state_dict(), "best.pt")
        train(run, model, optimizer, torch.randn(4, 4), 1)
    result(model)
"""
NO_ROLLBACK = "from resumer.files import rollback; rollback._plan = lambda *_: []"


@pytest.mark.long
def test_a_file_that_the_loop_reads_back_is_as_of_the_checkpoint(tmp_path):
    calm, stopped = idioms.both(tmp_path, GOES_BACK, count=1, stops=[], kills=[11])
    assert (stopped.results, stopped.status.exact) == (calm.results, True)
    assert (
        idioms.run(tmp_path / "off", GOES_BACK, 1, kills=[11], SABOTAGE=NO_ROLLBACK).results != calm.results
    )


@pytest.mark.long
def test_the_files_go_back_to_an_older_checkpoint_if_the_newest_is_damaged(tmp_path):
    calm = idioms.run(tmp_path / "calm", GOES_BACK, 1)
    ranks.launch(idioms.write(tmp_path / "stopped", GOES_BACK), 1, env={"KILLS": "[11]"})
    (newest,) = tmp_path.glob("stopped/run/checkpoints/step-*8/rank-*")
    newest.write_bytes(b"damaged")
    stopped = idioms.run(tmp_path / "stopped", GOES_BACK, 1)
    assert "resuming from step 4" in stopped.logs[0]
    assert stopped.results == calm.results


@pytest.mark.long
def test_a_file_that_was_left_alone_is_named_if_the_loop_reads_it(tmp_path):
    ranks.launch(idioms.write(tmp_path, GOES_BACK), 1, env={"KILLS": "[11]"})
    (tmp_path / "best.pt").write_bytes((tmp_path / "best.pt").read_bytes())
    assert (
        "./best.pt is read by the script, but is not as it was at step 8"
        in idioms.run(tmp_path, GOES_BACK, 1).unrestored
    )


CACHING = """
    class Rows(Dataset):
        def __len__(self): return 16
        def __getitem__(self, index):
            if not os.path.exists(f"cached-{index}"):
                torch.save(torch.full((4,), index / 16), f"draft-{index}")
                os.rename(f"draft-{index}", f"cached-{index}")
            return torch.load(f"cached-{index}")
    run, model, optimizer, _ = start()
    loader = DataLoader(Rows(), 1, num_workers=1)
    for x in run.batches(loader):
        train(run, model, optimizer, x, 1)
    result(model, sum(name.startswith("cached-") for name in os.listdir()))
"""


@pytest.mark.long
def test_the_cache_of_a_worker_that_is_forked_during_the_restore_is_real(tmp_path):
    assert "(16,)" in idioms.assert_exact(tmp_path, CACHING, count=1, stops=[3]).results["result-0"]


IN_MEMORY = """
import os, signal, torch, resumer
run = resumer.start(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in run.steps(12):
    model(torch.randn(2)).sum().backward()
    optimizer.step()
    count = int(open("count").read()) if step else 0
    open("count", "w").write(str(count + 1))
    run._loop.checkpointer.saves.saver.wait()
    if step == 9 and not run.resumed:
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.long
def test_the_files_go_back_to_a_checkpoint_in_memory(project):
    (project.folder / "train.py").write_text(IN_MEMORY)
    project.job(script="train.py", procs_per_node=1, checkpoint={"memory": "2 steps"}).submit()
    assert ", in memory" in project.run.attempt(2).rank_log(0).read_text()
    assert (project.folder / "count").read_text() == "12"


DATABASE = """
    import sqlite3
    run, model, optimizer, loader = start(every="never")
    def count():
        with sqlite3.connect("visits.db") as database:
            database.execute("create table if not exists visits (step)")
            database.execute("insert into visits values (1)")
            return database.execute("select count(*) from visits").fetchone()[0]
    for step in run.steps(6):
        if step == 2: run.save(wait=True)
        train(run, model, optimizer, torch.randn(4, 4), count())
    result(model)
"""


@pytest.mark.long
def test_a_database_that_has_changed_since_the_checkpoint_is_named(tmp_path):
    idioms.assert_named(tmp_path, DATABASE, "./visits.db is a database", count=1, stops=[], kills=[5])


COUNTERS = {
    "mapped": ("visits = np.memmap('visits', 'f4', 'r+')", "visits[0] += 1; count = float(visits[0])"),
    "HDF5": (
        "import h5py",
        "file = h5py.File('visits.h5', 'a'); count = file.attrs['n'] = file.attrs.get('n', 0) + 1; file.close()",
    ),
}
COUNTING = """
    os.path.exists("visits") or np.zeros(1, "f4").tofile("visits")
    run, model, optimizer, loader = start(every="never", keep=9)
    {}
    for step in run.steps(6):
        if step == 2: run.save(wait=True)
        {}
        train(run, model, optimizer, torch.randn(4, 4), count)
    result(model)
"""


@pytest.mark.long
@pytest.mark.parametrize("kind", COUNTERS)
def test_such_a_file_is_named_after_a_kill(tmp_path, kind):
    idioms.assert_named(tmp_path, COUNTING.format(*COUNTERS[kind]), "./visits", count=1, stops=[], kills=[5])


def test_the_proofs_step_leaves_no_trace_in_a_mapped_file(tmp_path):
    text = COUNTING.format(*COUNTERS["mapped"])
    idioms.assert_exact(tmp_path, text, count=1, stops=[4])
    off = "from resumer.files import open_files; open_files.make_mappings_private = lambda _: None"
    idioms.assert_differs_without(off, tmp_path / "off", text, count=1, stops=[4])


@pytest.mark.long
def test_a_resume_with_no_journal_names_a_mapped_file_that_has_changed(tmp_path):
    script = idioms.write(tmp_path, COUNTING.format(*COUNTERS["mapped"]))
    ranks.launch(script, 1, env={"KILLS": "[5]"})
    shutil.rmtree(tmp_path / "run/.files")
    assert "./visits is a database or a mapped file" in ranks.launch(script, 1).log


TRACKED = """
    import mlflow, wandb
    run, model, optimizer, loader = start()
    mlflow.set_tracking_uri("file:mlruns")
    mlflow.start_run()
    tracker = wandb.init(mode="offline")
    tracker._log = lambda data, **more: io.FileIO("sent", "a").write(b"%d " % data["step"])
    for epoch in run.epochs(2):
        mlflow.log_metric("epoch", epoch)
        for x, y in run.batches(loader):
            mlflow.log_metrics({"step": run.step})
            wandb.log({"step": run.step})
            train(run, model, optimizer, x, y)
    result(model)
"""


@pytest.mark.long
def test_trackers_get_each_value_once_and_the_stop_has_its_proof(tmp_path):
    env = {
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_ERROR_REPORTING": "false",
    }
    stopped = idioms.run(tmp_path, TRACKED, 1, stops=[6], **env)
    assert stopped.status.progress.proved_resumes == 1
    for name, count in (("step", 8), ("epoch", 2)):
        lines = [
            line for path in tmp_path.glob(f"mlruns/**/{name}") for line in path.read_text().splitlines()
        ]
        assert sorted(float(line.split()[1]) for line in lines) == list(range(count))
    assert (tmp_path / "sent").read_text().split() == list("01234567")


FORKED = """
import os, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
assert not os.path.exists("latest.pt")
for step in range(8):
    if step == 5:
        model.load_state_dict(torch.load("latest.pt"))
    optimizer.zero_grad()
    model(torch.randn(2, 4)).square().mean().backward()
    optimizer.step()
    if step in (1, 6):
        torch.save(model.state_dict(), "latest.pt")
    if step == 7 and "runs/fork" not in os.environ["RESUMER_ATTEMPT"]:
        open("parents", "w").close()
"""


@pytest.mark.long
def test_a_fork_hides_its_parents_files_from_the_set_up_and_takes_none_back(project):
    (project.folder / "train.py").write_text(FORKED)
    project.job(script="train.py", port=True, procs_per_node=1, checkpoint={"keep_every": 4}).submit()
    parents = (project.folder / "latest.pt").read_bytes()
    project.resumer("fork", "runs/job", "runs/fork", "--step", "4")
    project.resumer("resume", "runs/fork", "--local")
    status = project.status("runs/fork")
    assert status["state"] == "completed" and "./latest.pt is read by the script" in json.dumps(
        status["unrestored"]
    )
    assert (project.folder / "parents").exists()
    assert parents in [path.read_bytes() for path in project.folder.glob("runs/fork/.files/kept/*")]


LIGHTNING = """
    import lightning, resumer.lightning
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()
        def configure_optimizers(self): return torch.optim.Adam(self.parameters(), 0.01)
        def training_step(self, batch):
            self.log("loss", loss := (self.net(batch[0]) - batch[1]).square().mean())
            return loss
        def on_train_batch_end(self, *_): disturb(run)
        def on_train_epoch_end(self): self.log("score", abs(self.current_epoch - 1.0))
    run = resumer.start(0, run_dir="run", every="5 steps")
    ours = resumer.lightning.Resumer()
    best = lightning.pytorch.callbacks.ModelCheckpoint(f"out/{time.time_ns()}", monitor="score", save_last=True)
    logger = lightning.pytorch.loggers.CSVLogger("out", flush_logs_every_n_steps=1)
    trainer = lightning.Trainer(max_epochs=4, callbacks=[ours, best], logger=logger, log_every_n_steps=1)
    torch.manual_seed(0)
    trainer.fit(model := Model(), batches())
    last = torch.load(best.best_model_path, weights_only=False)
    result(model, last["global_step"], sorted(os.listdir(best.dirpath)))
    open("rows", "w").write(open(logger.experiment.metrics_file_path).read())
"""
TRANSFORMERS = """
    import transformers, resumer.transformers
    from transformers.trainer_utils import get_last_checkpoint
    class Disturb(transformers.TrainerCallback):
        def on_step_end(self, *_, **__): disturb(run)
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=9))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(9, (32, 5))]
    options = dict(max_steps=16, save_steps=2, save_total_limit=2, report_to=[], use_cpu=True)
    arguments = transformers.TrainingArguments("out", **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Disturb()])
    run = resumer.transformers.attach(trainer, seed=0, run_dir="run", every="5 steps")
    assert get_last_checkpoint("out") is None
    trainer.train()
    result(model, sorted(os.listdir("out")))
    open("rows", "wb").write(open("out/checkpoint-14/model.safetensors", "rb").read())
"""


NO_PERIODIC_SAVE = LIGHTNING.replace("5 steps", "never")


@pytest.mark.parametrize(
    "text", [LIGHTNING, NO_PERIODIC_SAVE, TRANSFORMERS], ids=["lightning", "rolled back", "transformers"]
)
@pytest.mark.long
def test_a_frameworks_own_checkpoints_and_logs_end_as_in_an_undisturbed_run(tmp_path, text):
    calm, stopped = idioms.both(tmp_path, text, count=1, stops=[3, 15], kills=[9, 14])
    assert (stopped.results, stopped.status.exact) == (calm.results, True), stopped.unrestored
    assert (tmp_path / "stopped/rows").read_bytes() == (tmp_path / "calm/rows").read_bytes()
    assert len(list(tmp_path.glob("stopped/out/*"))) == len(list(tmp_path.glob("calm/out/*")))
