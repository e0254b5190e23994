"""The progress display when stderr is not a terminal."""

from ray_persona.cli.progress import show_progress
from ray_persona.progress import Progress


def test_log_has_one_line_per_stage_and_per_dev_result(capsys):
    dev_result = {"epoch": 1, "loss": 0.5, "dev_loss": 0.25, "dev_metric": 0.75}
    with show_progress() as display:
        assert not display.has_updates
        display(Progress("fold 1/2", 0, 4))
        display(Progress("fold 1/2", 1, 4, {"loss": 0.6}))
        display(Progress("fold 1/2", 4, 4, dev_result))
        display(Progress("fold 1/2", 4, 4, dev_result))
        display(Progress("fold 2/2", 1, 4))
    assert display.has_updates
    assert capsys.readouterr().err.splitlines() == [
        "fold 1/2: 0%",
        "fold 1/2: 100%, epoch 1, loss 0.5000, dev loss 0.2500, dev metric 0.750",
        "fold 2/2: 25%",
    ]
