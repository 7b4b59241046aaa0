"""A step that two attempts both make must give the same bits in each."""

import time

import pytest

from resumer.reports import timeline
from resumer.reports.status import as_json, as_text
from resumer.training.save import last_step
from tests.support import idioms, toy

TEXT = """
    run, model, optimizer, loader = start(every="4 steps", prove={prove})
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        for x, y in run.batches(loader):
            run.log(loss=train(run, model, optimizer, x, y * {scale}))
            {more}
    result(model)
"""
HIDDEN = "(1 + os.path.exists('STOPS-6-0') * len(os.listdir('run/attempts')) * (run.rank == 2))"


def text(prove=True, scale=1, more=""):
    return TEXT.format(prove=prove, scale=scale, more=more)


def proofs(outcome):
    return [attempt["proof"] for attempt in as_json(outcome.status)["attempts"]]


def counts(outcome):
    status = as_json(outcome.status)
    return status["proved_resumes"], status["resumes"]


def test_a_stop_trains_one_step_more_and_the_resume_matches_it(tmp_path):
    stopped = idioms.assert_exact(tmp_path, text(), stops=[2, 6])
    assert proofs(stopped) == [None, "matched", "matched"]
    assert counts(stopped) == (2, 2)
    assert (tmp_path / "stopped/run/metrics.jsonl").read_text() == (
        tmp_path / "calm/run/metrics.jsonl"
    ).read_text()


def test_a_difference_that_no_variable_shows_is_found(tmp_path):
    stopped = idioms.run(tmp_path, text(scale=HIDDEN), stops=[6])
    assert (proofs(stopped), stopped.status.exact) == ([None, "differed"], False)
    assert counts(stopped) == (0, 1)
    assert "step 7 gave other weights" in stopped.status.progress.inexact[0]


def test_without_the_proof_the_run_is_not_called_exact(tmp_path):
    stopped = idioms.run(tmp_path, text(prove=False, scale=HIDDEN), stops=[6])
    assert (proofs(stopped), stopped.status.exact) == ([None, None], None)
    assert "there is no proof" in stopped.unrestored


def test_a_resume_with_no_proof_is_counted_and_shown(tmp_path):
    writes = "(os.system('true') or 1 if run.step == 6 else 1)"
    stopped = idioms.run(tmp_path, text(scale=writes), count=1, stops=[2, 6, 9])
    assert (proofs(stopped), counts(stopped)) == ([None, "matched", None, "matched"], (2, 3))
    assert "resumes     2 of 3 proved" in as_text(stopped.status)
    assert "<dd>2 of 3</dd>" in timeline.page([(timeline.account(stopped.status, time.time()), {})])


def test_the_steps_that_are_redone_after_a_kill_prove_it_unasked(tmp_path):
    waiting = "if run.step == 3: run.save(wait=True)"
    stopped = idioms.assert_exact(tmp_path, text(prove=False, more=waiting), stops=[], kills=[7])
    assert proofs(stopped) == [None, "matched"]


def test_a_kill_in_the_extra_step_loses_nothing(tmp_path):
    killer = "(os.kill(os.getpid(), signal.SIGKILL) if run.step == 6 and not run.resumed else 1)"
    stopped = idioms.run(tmp_path, text(scale=killer), stops=[6])
    assert "resuming from step 6" in stopped.logs[1]
    assert (proofs(stopped), stopped.status.exact) == ([None, None], None)
    assert 6 in toy.steps_saved(tmp_path / "run")


EFFECTS = """
    run, model, optimizer, loader = start()
    file = open(f"lines-{{run.rank}}", "a")
    for step in run.steps(8):
        x = torch.randn(4, 4)
        if run.rank == 1: {before}
        train(run, model, optimizer, x, 1)
        print("after", step, file=file)
    file.close()
    result(model, open("lines-1").read() if run.rank == 1 else "", sorted(os.listdir("made")))
"""
WRITES = {
    "nothing": "print('to the console', file=sys.stderr)",
    "print": "print('before', step, file=file)",
    "write": "file.write(f'before {step}')",
    "open": "open('made/' + str(len(os.listdir('made'))), 'w').close()",
    "torch.save": "torch.save(x, 'made/' + str(len(os.listdir('made'))))",
    "child": "os.system(f'touch made/{len(os.listdir(\"made\"))}')",
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.long(from_case=2)
def test_a_stop_repeats_none_of_the_scripts_writes(tmp_path, write):
    """For a child, one rank gives the step up, while the others wait for it in the backward pass."""
    text = idioms.script("os.makedirs('made', exist_ok=True)", EFFECTS.format(before=WRITES[write]))
    calm, stopped = idioms.both(tmp_path, text, stops=[3])
    assert stopped.results == calm.results
    assert stopped.status.exact is (None if write == "child" else True)


def test_with_too_little_time_it_is_left_out(tmp_path):
    hurried = "from resumer.training.save import last_step; last_step.LONGEST_SECONDS = 0"
    stopped = idioms.run(tmp_path, text(), stops=[6], SABOTAGE=hurried)
    assert "too little time" in stopped.logs[0]
    assert (proofs(stopped), stopped.status.exact) == ([None, None], None)


@pytest.mark.parametrize(
    ("elapsed", "iteration", "grace", "fits"),
    [(5, 2, 30, True), (19, 2, 30, False), (5, 10, 30, False), (5, 10, None, True), (5, 100, 3600, False)],
)
def test_the_extra_step_must_fit_well_within_the_grace_time(elapsed, iteration, grace, fits):
    assert last_step.fits(elapsed, iteration, grace) is fits
