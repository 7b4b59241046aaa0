"""How a script's loops end, follow one another and are found again, on real ranks."""

import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch

import resumer
from resumer.cli.main import main
from tests.support import idioms, ranks, toy

SET_UP = "run, model, optimizer, loader = start()\nrun.track(model=model, optimizer=optimizer)\n"


def script(text):
    return SET_UP + textwrap.dedent(text)


def attempt(folder, text, count=3, **env):
    return ranks.launch(idioms.write(folder, text), count, env=env)


@pytest.mark.parametrize(
    "handler", ["finally:\n    run.save()", "except BaseException:\n    run.save()\n    raise"]
)
@pytest.mark.long(from_case=1)
def test_a_save_while_a_stop_unwinds_does_not_end_the_run(tmp_path, handler):
    loop = "try:\n    for epoch in run.epochs(4):\n        for x, y in run.batches(loader):\n"
    idioms.assert_exact(
        tmp_path,
        f"{SET_UP}{loop}            train(run, model, optimizer, x, y)\n{handler}\nresult(model)",
        stops=[6],
    )


@pytest.mark.parametrize(
    "after",
    ["except ValueError: run.save()", "except ValueError: pass\nrun.save()", "except ValueError: pass"],
)
@pytest.mark.parametrize("failing", [[0, 1, 2], [1]], ids=["all ranks", "one rank"])
def test_an_error_never_replaces_a_checkpoint_with_half_a_step(tmp_path, after, failing):
    text = script(f"""
        try:
            for step in run.steps(9):
                if step == 3:
                    model.module[0].bias.data.fill_(7)
                    if run.rank in {failing}: raise ValueError
                    break
                train(run, model, optimizer, *loader.dataset[:4])
                run.save(wait=True)
    """)
    assert not any(attempt(tmp_path, text + after).codes)
    assert toy.steps_saved(tmp_path / "run") == [1, 2, 3]
    assert not resumer.load(tmp_path / "run")["model"]["0.bias"].eq(7).any()


def test_a_script_that_swallows_the_stop_is_not_completed(tmp_path):
    text = script("""
        try:
            for step in run.steps(9):
                train(run, model, optimizer, *loader.dataset[:4])
        except SystemExit:
            pass
    """)
    attempt(tmp_path, text, STOPS="[4]")
    assert (idioms.status(tmp_path).state, toy.steps_saved(tmp_path / "run")) == ("paused", [4])


def test_a_break_on_the_scripts_own_signal_handler_does_not_finish_the_loop(tmp_path):
    text = script("""
        told = []
        signal.signal(signal.SIGUSR1, lambda *_: told.append(1))
        for step in run.steps(9):
            train(run, model, optimizer, *loader.dataset[:4])
            if told: break
        run.save()
    """)
    attempt(tmp_path, text, STOPS="[4]")
    assert idioms.status(tmp_path).state == "paused"
    attempt(tmp_path, text)
    assert (idioms.status(tmp_path).state, toy.steps_saved(tmp_path / "run")) == ("completed", [4, 9])


ENDINGS = {
    "break": "for step in run.steps(99):\n    STEP\n    if step == 4: break\nmodel.zero_grad()",
    "break out of two loops": "for epoch in run.epochs(9):\n    for _ in run.batches(loader):\n        STEP\n"
    "        if run.step == 4: break\n    if run.step == 5: break",
    "return": "def main():\n    for _ in run.epochs(9):\n        for _ in run.batches(loader):\n"
    "            STEP\n            if run.step == 4: return\nmain()",
    "sys.exit(0)": "for step in run.steps(99):\n    STEP\n    if step == 4:\n"
    "        torch.distributed.destroy_process_group()\n        sys.exit(0)",
    "a progress bar that is kept": "import tqdm\nbar = tqdm.tqdm(run.steps(99))\nfor step in bar:\n    STEP\n"
    "    if step == 4: break\ntorch.distributed.destroy_process_group()",
    "islice": "for step in itertools.islice(run.steps(99), 5):\n    STEP",
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_a_loop_that_is_left_on_purpose_saves_its_final_state(tmp_path, ending):
    step = "train(run, model, optimizer, *loader.dataset[:4]); torch.save(model.state_dict(), f'last-{run.rank}')"
    result = attempt(tmp_path, SET_UP + ending.replace("STEP", step))
    assert not any(result.codes), result
    assert (idioms.status(tmp_path).state, toy.steps_saved(tmp_path / "run")) == ("completed", [5])
    assert torch.equal(
        resumer.load(tmp_path / "run")["model"]["0.weight"],
        torch.load(tmp_path / "last-0")["module.0.weight"],
    )


@pytest.mark.long
def test_a_loop_that_the_script_still_holds_at_exit_prints_no_error(tmp_path):
    """In a Python of its own, since the tests' forked ranks skip the clearing of modules."""
    text = script("""
        torch.held = iter(run.steps(5))
        for step in torch.held:
            break
    """)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [sys.executable, idioms.write(tmp_path, text)], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Exception ignored" not in done.stderr, done.stderr


def test_export_warns_if_the_checkpoint_is_older_than_the_last_step(tmp_path, capsys):
    text = script("""
        for step in run.steps(9):
            train(run, model, optimizer, *loader.dataset[:4])
            if step == 1: run.save(wait=True)
            assert step < 4
    """)
    attempt(tmp_path, text, 1)
    assert main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "a.pt")]) == 0
    assert "reached step 5, but its newest checkpoint is of step 2" in capsys.readouterr().err


PHASES = """
    run, model, optimizer, loader = start(keep=1)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(LIMIT):
        train(run, model, optimizer, *loader.dataset[:4])
        if step == 3: break
    teacher, noise, began = copy.deepcopy(model.module).eval(), torch.randn(1), run.step
    for epoch in run.epochs(3):
        for x, y in run.batches(loader):
            train(run, model, optimizer, x, teacher(x).detach() + noise / began)
    result(model)
"""


@pytest.mark.parametrize("limit", ["4", "99"], ids=["at its count", "by break"])
@pytest.mark.long(from_case=1)
def test_code_between_two_loops_sees_what_the_first_ended_with(tmp_path, limit):
    idioms.assert_exact(
        tmp_path,
        PHASES.replace("LIMIT", limit).replace("== 3", f"== {3 if limit == '99' else -1}"),
        stops=[2, 4, 6, 14],
    )


def test_without_the_kept_state_that_run_differs_and_is_not_called_exact(tmp_path):
    off = (
        "from resumer.checkpoint.directory_store import DirectoryStore; DirectoryStore.keep = lambda *_: None"
    )
    calm, stopped = idioms.both(tmp_path, PHASES.replace("LIMIT", "99"), stops=[6], SABOTAGE=off)
    assert stopped.results != calm.results
    assert stopped.status.exact is False and "was not kept" in stopped.unrestored


@pytest.mark.long
def test_a_resume_may_leave_out_an_earlier_loop(tmp_path):
    text = script("""
        if not run.resumed:
            for _ in run.steps(1):
                train(run, model, optimizer, *loader.dataset[:4])
        for _ in run.steps(9):
            train(run, model, optimizer, *loader.dataset[:4])
        result(model, run.step)
    """)
    idioms.assert_exact(tmp_path, text, stops=[3, 6])


@pytest.mark.long
def test_an_attempt_that_never_restores_is_not_completed(project):
    (project.folder / "train.py").write_text(
        "import resumer, signal\nrun = resumer.start(0)\n"
        "for step in () if run.resumed else run.steps(5):\n    signal.raise_signal(signal.SIGUSR1)\n"
    )
    assert "nothing was restored" in project.job(script="train.py", procs_per_node=1).submit(status=1).stderr
    assert project.reasons() == ["preempted", "refused"]
    for status in (75, 0):
        project.call(sys.executable, "train.py", status=status)
    assert "nothing was restored" in project.status("runs/train")["error"]


@pytest.mark.long
def test_plain_epochs_are_warned_of_at_once_and_their_resume_is_not_called_exact(tmp_path):
    text = script("""
        for epoch in range(3):
            for x, y in run.batches(loader):
                train(run, model, optimizer, x, y)
        result(model)
    """)
    calm, stopped = idioms.both(tmp_path, text, stops=[6])
    assert "run.epochs" in calm.status.warnings[0] and calm.status.exact
    assert stopped.status.exact is None and "run.epochs" in stopped.unrestored
    assert not list(tmp_path.glob("*/run/checkpoints/end-of-loop-*"))


def test_forked_children_die_of_term_and_stop_nothing(tmp_path):
    text = script("""
        import multiprocessing
        for step in run.steps(20):
            child = multiprocessing.Process(target=time.sleep, args=[600])
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
        with multiprocessing.Pool(2) as pool:
            for worker in multiprocessing.active_children():
                os.kill(worker.pid, signal.SIGUSR2)  # as Slurm's warning does
            assert pool.map(abs, [-1]) == [1] and len(multiprocessing.active_children()) == 2
        result(model)
    """)
    assert len(idioms.run(tmp_path, text, 1).logs) == 1


def test_a_reason_that_only_another_rank_has_reaches_status(tmp_path):
    text = script("""
        numbers = run.steps(4)
        for step in (number for _, number in enumerate(each for each in numbers)) if run.rank == 2 else numbers:
            train(run, model, optimizer, *loader.dataset[:4])
        result(model)
    """)
    stopped = idioms.run(tmp_path, text, stops=[2])
    assert stopped.status.exact is False and "enumerate" in stopped.status.progress.inexact[0]


def test_a_dtensor_in_a_tracked_dict_is_restored_on_a_resize(tmp_path):
    text = """
        from torch.distributed.tensor import Shard, init_device_mesh, zeros
        run = resumer.start(0, run_dir="run", resize="inexact")
        total = zeros(12, device_mesh=init_device_mesh("cpu", (run.world_size,)), placements=[Shard(0)])
        run.track(state={"total": total})
        for step in run.steps(3):
            total += 1
            disturb(run)
        result(nn.Identity(), total.full_tensor().tolist())
    """
    assert str([3.0] * 12) in idioms.run(tmp_path, text, [3, 2], stops=[2]).results["result-0"]


def test_metrics_are_strict_json(tmp_path):
    attempt(
        tmp_path, script("for _ in run.steps(1): run.log(a=float('nan'), b=torch.tensor(1) / 0, c=1.5)"), 1
    )
    line = (tmp_path / "run/metrics.jsonl").read_text()
    assert json.loads(line, parse_constant=pytest.fail) == {"step": 1, "a": None, "b": None, "c": 1.5}


OWN_FILES = """
    run, model, optimizer, loader = start(keep=1)
    run.track(model=model)
    for step in run.steps(6):
        if step == 2:
            for name in ("step-5", "step-000000099", "step-000000002"):
                (run.dir / "checkpoints" / name).mkdir(exist_ok=True)
                (run.dir / "checkpoints" / name / "mine").write_text(name)
        run.save(wait=True)
        disturb(run)
    result(model)
"""


def test_pruning_and_restarts_leave_the_scripts_own_files(tmp_path):
    idioms.run(tmp_path, OWN_FILES, 1, stops=[4])
    kept = {path.parent.name for path in tmp_path.glob("run/checkpoints/*/mine")}
    assert kept == {"step-5", "step-000000099", "step-000000002"}
    assert toy.steps_saved(tmp_path / "run") == [2, 5, 6, 99]


def test_a_start_in_a_folder_with_other_records_changes_nothing(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_text("mine")
    assert "holds a metrics.jsonl that resumer would overwrite" in attempt(tmp_path, SET_UP).log
    assert toy.contents(tmp_path / "run") == {tmp_path / "run/metrics.jsonl": b"mine"}


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    text = script("for _ in run.steps(9): disturb(run)")
    for name, step in (("ours", 2), ("other", 4)):
        attempt(tmp_path / name, text, 1, STOPS=f"[{step}]")
    shutil.copytree(tmp_path / "other/run/checkpoints", tmp_path / "ours/run/checkpoints", dirs_exist_ok=True)
    assert "step-000000004 was saved by another run" in attempt(tmp_path / "ours", text, 1).log
    assert toy.steps_saved(tmp_path / "ours/run") == [2, 4]


def test_starting_a_process_group_after_resumer_is_explained(tmp_path):
    log = attempt(tmp_path, SET_UP + "torch.distributed.init_process_group('gloo')").log
    assert "Call resumer.start after init_process_group" in log and "Traceback" not in log


def test_ranges_give_their_own_numbers(tmp_path):
    text = """
        run, model, optimizer, loader = start()
        seen = []
        for epoch in run.epochs(range(1, 6, 2)):
            for step in run.steps(range(10, 4, -2)):
                seen.append((epoch, step))
                train(run, model, optimizer, torch.randn(4, 4), epoch)
        assert seen == list(itertools.product([1, 3, 5], [10, 8, 6]))
        result(model)
    """
    idioms.assert_exact(tmp_path, text, count=1, stops=[2, 3, 7])
