"""Loops nest to any depth, and the checkpoint replaces what the code between their heads computes again."""

import pytest

import resumer
from tests.support import idioms, unedited

FOLDS = """
    rows, scores = torch.randn(18, 4), []
    def one_fold(fold, held):
        model, optimizer = network()
        loader = DataLoader(rows[~held], 4, shuffle=True)
        best = 9.0
        for epoch in range(3):
            for i, x in enumerate(loader):
                best = min(best, train(model, optimizer, x))
                tick(fold, epoch, i)
        return best, digest(model), model(rows[held]).sum().item()
    for fold, held in enumerate(torch.arange(18) % 3 == number for number in range(3)):
        print("fold begins", fold)
        scores.append(one_fold(fold, held))
    result(scores)
"""


def test_a_resume_runs_no_finished_fold_again(tmp_path):
    plan = {"0.1.0": "USR2", "1.2.2": "USR2", "2.1.1": "KILL"}
    _, disturbed = unedited.assert_as_plain(tmp_path, FOLDS, plan)
    assert disturbed.log.count("fold begins 0") == 2 and disturbed.log.count("fold begins 1") == 1
    assert resumer.load(tmp_path / "disturbed/run").keys() >= {"model", "optimizer"}


SHUFFLED = """
    def split(count):
        yield from np.array_split(np.random.permutation(count), 3)
    model, optimizer = network()
    loader, folds = batches(), []
    for fold, held in enumerate(split(9)):
        folds.append(held.tolist())
        for epoch in range(2):
            for i, x in enumerate(loader):
                train(model, optimizer, x * np.random.rand())
                tick(fold, epoch, i)
    result(model, folds)
"""


def test_folds_that_a_generator_draws_are_drawn_again_as_they_were(tmp_path):
    unedited.assert_as_plain(tmp_path, SHUFFLED, {"0.0.1": "USR2", "1.1.0": "USR2"})


@pytest.mark.long
def test_a_generator_that_gives_other_folds_is_named(tmp_path):
    text = SHUFFLED.replace("np.random.permutation", "np.random.default_rng(signals_sent()).permutation")
    _, disturbed = unedited.both(tmp_path, text, {"0.0.1": "USR2"})
    assert disturbed.status.exact is False and "gives another item" in disturbed.log


def test_an_inner_loop_keeps_the_count_that_it_began_with(tmp_path):
    text = """
        model, optimizer = network()
        json.dump(6, open("out/count.json", "w"))
        for epoch in range(2):
            for step in range(json.load(open("out/count.json"))):
                train(model, optimizer, torch.randn(4, 4))
                json.dump(3, open("out/count.json", "w"))
                tick(epoch, step)
        result(model)
    """
    unedited.assert_as_plain(tmp_path, text, {"0.1": "USR2"})


@pytest.mark.long
def test_each_fold_may_have_a_ddp_wrapper_of_its_own_on_three_ranks(tmp_path):
    text = """
        torch.distributed.init_process_group("gloo")
        digests = []
        for seed in range(3):
            torch.manual_seed(seed * 10 + torch.distributed.get_rank())
            bare, optimizer = network()
            model, loader = nn.parallel.DistributedDataParallel(bare), batches()
            for epoch in range(2):
                for i, x in enumerate(loader):
                    train(model, optimizer, x)
                    tick(seed, epoch, i)
            digests.append(digest(model))
        result(digests)
    """
    unedited.assert_as_plain(tmp_path, text, {"0.1.0": "USR2", "1.1.2": "USR2", "2.1.0": "USR2"}, count=3)


@pytest.mark.long
def test_each_fold_may_shard_a_model_of_its_own(tmp_path):
    text = """
        from torch.distributed import device_mesh, fsdp
        torch.distributed.init_process_group("gloo")
        mesh, outputs = device_mesh.init_device_mesh("cpu", (3,)), []
        for seed in range(2):
            model = fsdp.fully_shard(network(9)[0], mesh=mesh)
            optimizer, loader = torch.optim.AdamW(model.parameters(), 0.01), batches()
            for epoch in range(2):
                for i, x in enumerate(loader):
                    train(model, optimizer, x + torch.distributed.get_rank())
                    tick(seed, epoch, i)
            outputs.append([weight.full_tensor().sum().item() for weight in model.parameters()])
        result(outputs)
    """
    unedited.assert_as_plain(tmp_path, text, {"0.1.0": "USR2", "1.0.1": "USR2"}, count=3)


PHASES = """
    model, optimizer = network()
    loaders, history = {"train": batches(), "val": batches(8)}, []
    for epoch in range(3):
        for number, phase in enumerate(["train", "val"]):
            model.train(phase == "train")
            total = seen = 0
            for i, x in enumerate(loaders[phase]):
                total += train(model, optimizer, x) if phase == "train" else model(x).sum().item()
                seen += 1
                tick(epoch, phase, i)
            history.append((number, total / seen))
    result(model, history)
"""


@pytest.mark.long
def test_one_loop_may_serve_training_and_validation(tmp_path):
    unedited.assert_as_plain(tmp_path, PHASES, {"0.val.0": "USR2", "1.train.2": "USR2", "2.val.1": "KILL"})


@pytest.mark.long
def test_the_code_after_an_earlier_loop_of_the_epoch_gets_what_that_loop_left(tmp_path):
    text = """
        model, optimizer = network()
        first, second, means = batches(), batches(), []
        for epoch in range(3):
            losses = []
            for x in first:
                losses.append(train(model, optimizer, x))
            means.append(sum(losses) / len(losses))
            losses = []
            for i, x in enumerate(second):
                train(model, optimizer, x * means[-1])
                tick(epoch, i)
        result(model, means)
    """
    unedited.assert_as_plain(tmp_path, text, {"0.0": "USR2", "1.0": "USR2", "1.1": "USR2"})


@pytest.mark.long
def test_steps_and_batches_hold_other_loops_in_a_hand_port(tmp_path):
    text = """
        run, model, optimizer, loader = start()
        seen = []
        for number in run.steps(2):
            for count, (shard, _) in enumerate(run.batches(loader)):
                scale = torch.rand(())
                for again in run.epochs(2):
                    for row in run.batches(shard.split(2)):
                        seen.append((number, count, again, run.batch))
                        train(run, model, optimizer, row, scale)
        assert seen == list(itertools.product(range(2), range(4), range(2), range(2))) and run.step == 32
        result(model)
    """
    idioms.assert_exact(tmp_path, text, stops=[1, 6, 8, 19])


CONFIDENT = """
    pool = torch.randn(40, 4)
    model, optimizer = network(512)
    for epoch in range(3):
        with torch.no_grad():
            guesses = model(pool).squeeze()
        for i, x in enumerate(DataLoader(pool[guesses > guesses.mean()], 4, shuffle=True)):
            train(model, optimizer, x)
            tick(epoch, i)
    result(model)
"""


@pytest.mark.long
def test_a_loader_that_the_epoch_builds_from_the_model_is_put_back(tmp_path):
    unedited.assert_as_plain(tmp_path, CONFIDENT, {"0.1": "USR2", "1.0": "USR2", "1.2": "USR2"})


@pytest.mark.long
def test_one_that_is_too_large_to_keep_is_named(tmp_path):
    small = "from resumer.training.state import inner_loader; inner_loader._BUDGET = 0"
    text = CONFIDENT.replace("guesses > guesses.mean()", "guesses.argsort()[:16]")
    plain, disturbed = unedited.both(tmp_path, text, {"1.1": "USR2"}, SABOTAGE=small)
    assert not disturbed.ends_as(plain) and disturbed.status.exact is not True
    assert "was built otherwise than before" in disturbed.log


PROGRESS = """
    def with_progress(iterable, losses):
        count, marks = 0, []
        for batch in iterable:
            yield batch
            marks.append(sum(losses) / len(losses))
            count += 1
            lines.append((count, len(iterable), sum(marks)))
    model, optimizer = network()
    loader, lines = batches(20), []
    for epoch in range(2):
        losses = []
        for i, x in enumerate(with_progress(loader, losses)):
            losses.append(train(model, optimizer, x * (1 + i)))
            tick(epoch, i)
    result(model, lines)
"""


@pytest.mark.long
def test_a_progress_generator_is_not_run_without_the_loops_body(tmp_path):
    unedited.assert_as_plain(tmp_path, PROGRESS, {"0.0": "USR2", "0.3": "USR2", "1.2": "USR2"})


@pytest.mark.long
def test_replayed_through_the_generator_that_script_fails(tmp_path):
    off = "from resumer.cpython import statements; statements.only_passes_on = lambda _: False"
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        unedited.both(tmp_path, PROGRESS, {"0.3": "USR2"}, SABOTAGE=off)


@pytest.mark.long
def test_an_enumerate_around_epochs_counts_from_its_own_start(tmp_path):
    text = """
        model, optimizer = network()
        loader, seen = batches(), []
        for count, epoch in enumerate(range(1, 8, 3)):
            for i, x in enumerate(loader):
                train(model, optimizer, x)
                tick(epoch, i)
            seen.append(count)
        result(model, seen)
    """
    unedited.assert_as_plain(tmp_path, text, {"4.1": "USR2"})


def test_the_start_of_an_epoch_meets_the_model_as_it_was_built_then(tmp_path):
    """The waypoints skip a model that has not changed. Here it changes once, by a call that fails if repeated."""
    text = """
        model, optimizer = network()
        loader = batches()
        for epoch in range(6):
            if epoch == 4:
                assert model[2].p == 0.1 and not model.training
                model[2].p = 0.3
            if epoch == 5:
                assert model[2].p == 0.3
            model.train()
            for i, x in enumerate(loader):
                train(model, optimizer, x)
                tick(epoch, i)
            model.eval()
        result(model)
    """
    unedited.assert_as_plain(tmp_path, text, {"4.1": "USR2"})
    unedited.assert_as_plain(tmp_path / "later", text, {"5.0": "USR2"})
