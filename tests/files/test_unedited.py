"""What unedited scripts do with their files, against plain Python."""

import os
import textwrap

import pytest

from tests.support import ranks, unedited

BEST_IN_A_TEMPORARY_FOLDER = """
    loader, scores = batches(), []
    def fit(part):
        model, optimizer = network()
        with tempfile.TemporaryDirectory() as folder:
            best = os.path.join(folder, "best.pt")
            torch.save(model.state_dict(), best)
            for epoch in range(3):
                for i, x in enumerate(loader):
                    train(model, optimizer, x)
                    tick(part, epoch, i)
                if epoch == 0:
                    torch.save(model.state_dict(), best)
            model.load_state_dict(torch.load(best))
        scores.append(digest(model))
    CALLS
    result(scores)
"""


@pytest.mark.parametrize("calls", ["fit(0); fit(1)", "for part in range(2): fit(part)"])
@pytest.mark.long(from_case=1)
def test_the_best_weights_in_a_temporary_folder_come_back(tmp_path, calls):
    text = BEST_IN_A_TEMPORARY_FOLDER.replace("CALLS", calls)
    unedited.assert_as_plain(tmp_path, text, {"0.1.0": "USR2", "0.2.1": "USR2", "1.2.1": "KILL"})


@pytest.mark.long
def test_more_than_a_checkpoint_takes_is_named(tmp_path):
    small = "from resumer.training.components import temporary_files; temporary_files.MOST_BYTES = 0"
    text = BEST_IN_A_TEMPORARY_FOLDER.replace("CALLS", "fit(0)")
    plain, disturbed = unedited.both(tmp_path, text, {"0.1.0": "USR2"}, SABOTAGE=small)
    assert not disturbed.ends_as(plain) and disturbed.status.exact is None
    assert "more than a checkpoint takes" in disturbed.log


def loop(before="pass", after_epoch="pass", after="pass", epochs="4"):
    return textwrap.dedent(f"""
        model, optimizer = network()
        loader = batches()
        {before}
        for epoch in range({epochs}):
            for i, x in enumerate(loader):
                train(model, optimizer, x)
                tick(epoch, i)
            {after_epoch}
        {after}
        result(model)
    """)


@pytest.mark.parametrize("change", ["replaced", "removed"])
@pytest.mark.long(from_case=1)
def test_an_output_that_is_changed_during_a_pause_is_named_when_it_is_read(tmp_path, change):
    text = loop(
        after_epoch="epoch == 0 and json.dump(1, open('out/best.json', 'w'))",
        after="os.path.exists('out/best.json') and json.load(open('out/best.json'))",
    )
    script = unedited.write(tmp_path, text, is_ported=True)
    ranks.launch(script, 1, env=unedited.environment(tmp_path, {"2.0": "USR2"}))
    best = tmp_path / "out/best.json"
    best.write_text("22") if change == "replaced" else best.unlink()
    resumed = unedited.run(tmp_path, text, {})
    assert resumed.status.exact is None and "./out/best.json is read by the script" in resumed.log


@pytest.mark.long
def test_a_script_that_prunes_by_ctime_prunes_the_same_files(tmp_path):
    prune = (
        "time.sleep(0.02); json.dump(0, open(f'out/{epoch}.json', 'w')); "
        "[os.remove(old) for old in sorted(glob.glob('out/*'), key=os.path.getctime)[:-3]]"
    )
    never = "import resumer.training.save.schedule as s; s._Timer.due_by_step = lambda self, step: step == 10"
    plain, disturbed = unedited.both(
        tmp_path, loop("import glob", prune, epochs="5"), {"4.1": "KILL"}, SABOTAGE=never
    )
    assert disturbed.ends_as(plain) and "took back" in disturbed.log


def test_a_scripts_own_checkpoint_of_its_optimizer_has_the_same_bytes_after_a_resume(tmp_path):
    save = "torch.save({'model': model.state_dict(), 'optimizer': optimizer.state_dict()}, 'out/last.pt')"
    unedited.assert_as_plain(tmp_path, loop(after=save), {"1.1": "USR2"})
    plain, disturbed = ((tmp_path / name / "out/last.pt").read_bytes() for name in ("plain", "disturbed"))
    assert plain == disturbed


def test_a_secret_in_a_temporary_file_is_named_and_not_stored(tmp_path):
    write = "json.dump({'api_key': 'q7Zx81LmNp42RsTu'[::-1]}, open(folder + '/login.json', 'w'))"
    ported = unedited.run(tmp_path, loop("folder = tempfile.mkdtemp(dir='marks')", write), {})
    assert "has written a secret" in ported.log and ported.status.exact is None
    stored = (path for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert not any(b"uTsR24pNmL18xZ7q" in path.read_bytes() for path in stored)


def test_a_set_up_may_make_its_folder_again_before_training_has_written_to_it(tmp_path):
    before = "os.makedirs('out/run'); json.dump(1, open('out/run/config.json', 'w'))"
    unedited.assert_as_plain(
        tmp_path, loop(before, "json.dump(epoch, open('out/run/last.json', 'w'))"), {"0.1": "USR2"}
    )


def test_a_run_that_is_extended_keeps_its_results(tmp_path):
    text = loop(after="print(sys.argv[1], file=open('out/results.txt', 'a'))", epochs="int(sys.argv[1])")
    unedited.run(tmp_path, text, {}, args=["2"])
    assert unedited.run(tmp_path, text, {"2.0": "KILL"}, args=["4"]).files == {"out/results.txt": "2\n4\n"}


@pytest.mark.long
def test_a_folder_for_each_epoch_that_is_named_by_the_time_is_made_once(tmp_path):
    text = loop(after_epoch="json.dump(0, open(folder + '/last.json', 'w'))").replace(
        "    for i, x", "    os.mkdir(folder := f'out/{time.time_ns()}')\n    for i, x"
    )
    unedited.run(tmp_path, text, {"1.1": "USR2", "2.0": "USR2"})
    assert len(os.listdir(tmp_path / "out")) == 4
