"""What a rank does to its GPU: contexts, memory, waits and failures."""

import pytest

from tests.gpu.machine import MOCK, SET_UP
from tests.support import idioms, ranks
from tests.support.slurm import job_id, preempt, wait_for_steps

mock = pytest.mark.mock


def attempt(folder, text, count=1, **env):
    return ranks.launch(idioms.write(folder, idioms.script(SET_UP, text)), count, env=env)


def passes(folder, text, count=1, **env):
    result = attempt(folder, text, count, **env)
    assert not any(result.codes), result
    return result


@mock
def test_no_rank_makes_a_context_on_another_gpu_and_only_what_is_needed_is_pinned(tmp_path):
    text = """
        from mock_cuda import runtime
        run, model, optimizer, loader = start(width=600)
        loop(run, model, optimizer, loader)
        assert runtime.contexts == {run.rank}, runtime.contexts
        from resumer.checkpoint.format import lanes
        size, slabs = runtime.pinned.values()
        assert slabs == lanes.LANES * lanes.SLAB_BYTES
        share = sum(each.nbytes for each in model.parameters())
        assert size < 3 * share + 200_000, (size, share)
    """
    passes(tmp_path, text, 3)


def test_the_pinned_buffer_is_replaced_when_the_state_grows(tmp_path):
    text = """
        run = resumer.start(0, run_dir="run", every="1 steps", keep=9)
        run.track(rows=(rows := []))
        for step in run.steps(4):
            rows.append(torch.full([50_000], step, device=run.device))
        assert run._loop.checkpointer.saves.saver._staging._buffer.nbytes < 3 * 400_000 + 100_000
        assert [row.unique().item() for row in resumer.load("run", step=3)["rows"]] == [0, 1, 2]
    """
    passes(tmp_path, text)


@mock
def test_memory_that_cannot_be_pinned_only_slows_the_save(tmp_path):
    assert "could not be pinned" in passes(tmp_path, "loop(*start())", MOCK_CUDA_CANNOT_PIN="1").log


@mock
def test_fingerprints_make_no_large_temporary_and_wait_once(tmp_path):
    text = """
        from mock_cuda import runtime
        from resumer.checkpoint.format import tensors
        state = {str(n): torch.zeros(2**24 if n == 0 else 9, device="cuda") for n in range(100)}
        tensors.fingerprint_all(state)
        runtime.counts.update({"largest allocation": 0, "waits": 0})
        tensors.fingerprint_all(state)
        assert runtime.counts == {"largest allocation": 2**23, "waits": 1}, runtime.counts
    """
    passes(tmp_path, text)


@mock
def test_a_list_of_tensors_is_hashed_with_few_waits_and_to_the_same_digests(tmp_path):
    text = """
        from mock_cuda import runtime
        from resumer.snapshot import digests
        run = resumer.start(0, run_dir="run", every="1 steps", keep=9)
        few, many = ([torch.full([3], n, device="cuda") for n in range(count)] for count in (200, 3000))
        waits = runtime.counts["waits"]
        for step in run.steps(3):
            few[7] += 1
            many[7] += 1
        assert runtime.counts["waits"] - waits < 150, runtime.counts["waits"] - waits
        together = digests.of_items(few)
        assert digests.of_those_on_devices(few) == {id(tensor): digests.of_array(tensor) for tensor in few}
        digests._is_on_device = lambda _: False
        assert digests.of_items(few) == together
    """
    passes(tmp_path, text)


@mock
def test_a_save_waits_for_the_scripts_side_streams_before_it_copies(tmp_path):
    text = """
        run = resumer.start(0, run_dir="run", every="1 steps", keep=9)
        run.track(average=(average := torch.zeros(4, device=run.device)))
        run.ignore("side")
        side = torch.cuda.Stream()
        for step in run.steps(3):
            run._loop.checkpointer.saves.saver.wait()
            side.pending.append(lambda: average.add_(1))
        assert resumer.load("run", step=2)["average"].tolist() == [2] * 4
    """
    passes(tmp_path, text)


@mock
@pytest.mark.parametrize("is_new_nccl", [False, True])
def test_all_ranks_give_their_group_a_device_or_none_does(tmp_path, is_new_nccl):
    text = f"""
        from resumer.training.coordination import group
        group._NEW_NCCL = {is_new_nccl}
        seen, plain = [], torch.distributed.init_process_group
        def join(backend, **options):
            seen.append(options.get("device_id"))
            plain(backend, **options)
        torch.distributed.init_process_group = join
        torch.cuda.set_device(2 - int(os.environ["RANK"]))
        run = resumer.start(0, run_dir="run")
        assert seen == [run.device if {is_new_nccl} else None]
    """
    passes(tmp_path, text, 3)


@mock
def test_ranks_with_no_process_group_stay_on_the_gpu_that_they_use_and_resume(tmp_path):
    text = """
        torch.manual_seed(0)
        model = network().cuda()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        run = resumer.start(0, run_dir="run", join_group=False)
        for step in run.steps(4):
            train(run, model, optimizer, *torch.ones(2, 4, 4).cuda())
        assert not torch.distributed.is_initialized()
        result(model)
    """
    idioms.assert_exact(tmp_path, idioms.script(text), 2, stops=[2])


SAVED_VALUES = """
    from resumer.device.cuda import Cuda
    {}
    run = resumer.start(0, run_dir="run", every="1 steps", keep=9)
    run.track(small=(small := torch.zeros(4, device=run.device)))
    for step in run.steps(3):
        run._loop.checkpointer.saves.saver.wait()
        small += 1
    assert resumer.load("run", step=2)["small"].tolist() == [2] * 4
"""


@mock
def test_the_fixture_fails_a_save_that_does_not_wait_for_its_copies(tmp_path):
    passes(tmp_path / "on", SAVED_VALUES.format(""))
    assert (
        "AssertionError"
        in attempt(tmp_path / "off", SAVED_VALUES.format("Cuda.synchronize = lambda self: None")).log
    )


@mock
def test_a_copy_on_the_side_stream_is_complete_only_after_the_block(tmp_path):
    text = """
        from resumer import device
        gpu, target = device.of(torch.device("cuda", 1)), torch.zeros(2)
        with gpu.side_stream():
            gpu.copy(torch.ones(2, device=gpu.torch), target)
            assert target.tolist() != [1, 1]
        assert target.tolist() == [1, 1]
    """
    passes(tmp_path, text)


@mock
def test_no_step_waits_for_the_device_with_logical_ranks_and_logging(tmp_path):
    text = """
        from mock_cuda import runtime
        run, model, optimizer, _ = start(logical_ranks=4, every="never")
        run.track(model=model, optimizer=optimizer)
        waits = []
        for shares in run.batches(batches(128), elastic=True):
            for x, _ in shares:
                (loss := model(x.to(run.device, non_blocking=True)).mean()).backward()
                run.log(loss=loss)
            optimizer.step()
            waits.append(runtime.counts["waits"])
        assert waits[4] == waits[-1], waits
    """
    passes(tmp_path, text, 2)


@mock
@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("", "rank"),
        ("torch.zeros(1).cuda()", "rank"),
        ("torch.cuda.set_device(2 - rank)", "2 - rank"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = str(rank)", "0"),
    ],
)
def test_a_gpu_that_the_script_chose_stays(tmp_path, before, expected):
    text = f"""
        rank = int(os.environ["RANK"])
        {before}
        assert start()[0].device.index == torch.cuda.current_device() == {expected}
    """
    passes(tmp_path, text, 3)


@mock
def test_a_script_on_gloo_that_never_uses_the_one_gpu_stays_on_the_cpu(tmp_path):
    text = """
        torch.distributed.init_process_group("gloo")
        assert resumer.start(run_dir="run").device.type == "cpu"
    """
    passes(tmp_path, text, 3, CUDA_VISIBLE_DEVICES="0")


@mock
@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, "need a GPU each, but torch"),
        ({"MOCK_CUDA_BROKEN": "1"}, "does not work: CUDA error: uncorrectable ECC"),
        ({"MOCK_CUDA_NO_DRIVER": "1"}, "CUDA does not start on"),
    ],
)
def test_a_missing_or_failing_gpu_is_named(tmp_path, env, message):
    assert message in attempt(tmp_path, "start()", 3, **env).log


@mock
def test_a_torch_without_cuda_is_no_fault_of_the_node(tmp_path):
    text = """
        from resumer.device import cuda
        torch.backends.cuda.is_built = lambda: False
        raise cuda.missing(1, promised=True)
    """
    assert "InputError" in (log := attempt(tmp_path, text).log) and "built without CUDA" in log


@mock
def test_a_node_with_no_gpu_is_excluded_at_once(lab):
    lab.job({"length": 16, "epochs": 1}, nodes=2, gpus_per_node=1, env={"MOCK_CUDA_MISSING_ON": "n1"})
    lab.submit("--wait")
    first, second = lab.status()["attempts"]
    assert first["reason"] == "node_failure" and "on n1 need a GPU" in first["error"]
    assert (second["reason"], second["nodes"]) == ("completed", ["n2", "n3"])


@mock
@pytest.mark.parametrize(
    ("reduction", "env", "said"),
    [
        (
            "backend",
            {"MOCK_CUDA_NAME": "other"},
            "the GPU of rank 0 changed from mock to other. Keep the run on",
        ),
        (
            "backend",
            {"MOCK_NCCL": "7"},
            "NCCL of rank 0 changed from 2.30.0 to 2.30.7. Start runs with `reduction: o",
        ),
        (
            "backend",
            {"SABOTAGE": "torch.set_float32_matmul_precision('high')"},
            "switch cuda.matmul.fp32_precision of rank 0 changed",
        ),
        ("ordered", {"MOCK_NCCL": "7"}, None),
    ],
)
def test_a_resume_on_other_nodes_is_not_called_exact(tmp_path, reduction, env, said):
    text = f"loop(*start(reduction={reduction!r}), epochs=1)"
    attempt(tmp_path, text, 3, STOPS="[2]")
    passes(tmp_path, text, 3, **env)
    status = idioms.status(tmp_path)
    assert status.exact is (said is None)
    assert said is None or said in " ".join(status.progress.inexact)


@mock
def test_a_restore_across_nodes_sends_the_replicated_state_once_over_the_training_backend(tmp_path):
    text = """
        from mock_cuda import collectives
        real = os.uname()
        os.uname = lambda: os.uname_result([real[0], f"node-{int(os.environ['RANK']) // 2}", *real[2:]])
        run, model, optimizer, loader = start()
        run.track(model=model, optimizer=optimizer)
        run.ignore("sent", "before")
        before = collectives.sent["broadcast_"]
        for step in run.steps(4):
            if step == 2 and run.resumed:
                size = 4 * sum(each.nbytes for each in model.parameters())  # with two moments, and small gradients
                assert size <= collectives.sent["broadcast_"] - before < 1.1 * size
            train(run, model, optimizer, *torch.randn(2, 4, 4, device=run.device))
        result(model)
    """
    idioms.assert_exact(tmp_path, idioms.script(SET_UP, text), 4, stops=[2])


def test_offloaded_shards_stay_on_the_cpu(tmp_path):
    text = """
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        run = resumer.start(0, run_dir="run")
        state = {"moment": DTensor.from_local(torch.zeros(4), init_device_mesh("cuda", [1]), [Shard(0)]).cpu()}
        run.track(state=state)
        for step in run.steps(4):
            assert state["moment"].to_local().is_cpu
            state["moment"] = state["moment"] + 1
            disturb(run)
        result(nn.Identity(), state["moment"].to_local().tolist())
    """
    calm, stopped = idioms.both(tmp_path, idioms.script(text), 1, stops=[2])
    assert stopped.results == calm.results


LARGE_STATE = """
    from resumer.device.cuda import Cuda
    {}
    run = resumer.start(0, run_dir="run", every="never")
    sizes = [0, 5, 2**20, 2**20 + 3, 5 * 2**22, 7, 2**21]  # More than all lanes hold at once.
    state = [torch.zeros(size, dtype=torch.int32, device=run.device) for size in sizes] + [torch.zeros(9)]
    run.track(state=state)
    for step in run.steps(2):
        for number, each in enumerate(state):
            expected = (torch.arange(len(each), dtype=each.dtype) + number).to(each.device)
            assert not step or torch.equal(each, expected)
            each.copy_(expected)
        disturb(run)
"""


def test_a_stop_and_a_restore_move_every_byte_through_the_lanes(tmp_path):
    text = LARGE_STATE.format("")
    assert attempt(tmp_path, text, STOPS="[1]").codes == [ranks.STOPPED]
    assert "warning" not in passes(tmp_path, text).log


@mock
def test_lanes_whose_copies_are_wrong_are_found_out_and_not_used(tmp_path):
    text = LARGE_STATE.format("Cuda.copy = lambda *_: None")
    assert "plain ones are used" in attempt(tmp_path, text, STOPS="[1]").log
    passes(tmp_path, text)


@pytest.mark.skipif(MOCK, reason="the fixture has no Triton")
def test_the_triton_kernel_gives_the_references_fingerprints(tmp_path):
    text = """
        from resumer.device import fingerprint
        raw = {str(size): torch.randint(256, [size], dtype=torch.uint8, device="cuda") for size in (0, 9, 8192, 10**8)}
        assert fingerprint.has_kernel(raw["9"].device)
        assert fingerprint.in_one_launch(raw) == fingerprint.reference(raw)
    """
    passes(tmp_path, text)


@mock
@pytest.mark.parametrize("hardware", ["same", "any"])
def test_a_requeue_that_lands_on_another_model_of_gpu_asks_for_the_first(lab, hardware):
    (lab.folder / "train.py").write_text(
        "import os, time, torch, resumer\n"
        "run = resumer.start()\n"
        "for step in run.steps(10**6):\n"
        "    time.sleep(0.1)\n"
    )
    keys = {"gpus_per_node": 1, "hardware": hardware, "slurm": {"partition": "nograce"}}
    lab.job(script="train.py", nodes=1, procs_per_node=1, **keys)
    lab.submit()
    wait_for_steps(lab, 1)
    first = job_id(lab)
    blocker = preempt(lab, "--nodelist=n1,n2", "--nodes=2", seconds=600)
    try:
        if hardware == "same":
            lab.wait_for(lambda: job_id(lab) not in (first, None), "a new job")
            assert "gpu:a100:1" in lab.call("scontrol", "show", "job", job_id(lab)).stdout
            lab.call("scancel", blocker)
        wait_for_steps(lab, 2)
    finally:
        lab.call("scancel", blocker, status=None)
    models = [lab.run.attempt(number).record().gpu_model for number in (1, 2)]
    assert models == ["a100", "a100" if hardware == "same" else "v100"]
