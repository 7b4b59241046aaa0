"""A ported script's metrics come from its variables and its trackers."""

import json

import pytest

from tests.porting.programs import write


def records(project):
    return [json.loads(line) for line in project.run.metrics.read_text().splitlines()]


LOGS = """
    class Stats: pass
    stats = Stats()
    model, optimizer = network()
    for epoch in range(3):
        for number in range(2):
            loss = step(model, optimizer)
            print("LOSS", loss.item())
            epoch and once(signal.SIGUSR1)
        stats.score = [0.5, 0.25, 0.75][epoch]
"""


def test_variables_are_logged_once_when_they_change_and_keep_best_reads_them(project):
    keys = {"log": ["loss", "stats.score"], "checkpoint": {"keep_best": "min stats.score"}}
    write(project, LOGS, **keys).submit()
    printed = [
        line[5:] for line in project.resumer("logs", "job.yaml").stdout.splitlines() if line[:5] == "LOSS "
    ]
    assert [str(record["loss"]) for record in records(project)] == list(dict.fromkeys(printed))
    scores = {record["step"]: record["stats.score"] for record in records(project) if "stats.score" in record}
    assert scores == {2: 0.5, 4: 0.25, 6: 0.75}
    assert (project.run.checkpoints / "step-000000004").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "near"), [("los", "loss"), ("stats.scor", "has no such"), ("model", "not a single")]
)
def test_a_wrong_name_under_log_is_an_error(project, name, near):
    write(project, LOGS, log=[name]).submit(status=1)
    assert project.reasons() == ["looked", "refused"] and near in project.status()["error"]


TRACKED = """
    os.environ |= {"WANDB_MODE": "offline", "WANDB_SILENT": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    import mlflow, wandb
    from torch.utils.tensorboard import SummaryWriter
    mlflow.set_tracking_uri("mlruns")
    mlflow.start_run()
    wandb.init()
    model, optimizer = network()
    writer = None
    for number in range(5):
        loss = step(model, optimizer)
        if not number:
            writer = SummaryWriter("board")
        writer.add_scalar("board/number", number, number)
        wandb.log({"bias": {"loss": loss, "note": "text"}})
        mlflow.log_metric("flow", number, number)
        number == 2 and once(signal.SIGUSR1)
    writer.close()
    history = mlflow.MlflowClient().get_metric_history(mlflow.active_run().info.run_id, "flow")
    print("FLOW", [one.value for one in history])
    print("RUNS", len(mlflow.search_runs(output_format="list")))
"""


@pytest.mark.long
def test_what_goes_to_a_tracker_is_recorded_and_the_tracker_has_one_run_with_each_value_once(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    said = write(project, TRACKED).submit().stdout
    assert (project.reasons(), project.status()["exact"]) == (["looked", "preempted", "completed"], True)
    assert [(one["step"], one["board/number"], one["flow"]) for one in records(project)] == [
        (number + 1, number, number) for number in range(5)
    ]
    assert all(record.keys() == {"step", "board/number", "flow", "bias.loss"} for record in records(project))
    assert "FLOW [0.0, 1.0, 2.0, 3.0, 4.0]" in said and "RUNS 1" in said
    events = EventAccumulator(str(project.folder / "board")).Reload()
    assert [event.step for event in events.Scalars("board/number")] == [0, 1, 2, 3, 4]
