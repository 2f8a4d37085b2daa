import io
import re

import numpy as np
import pytest
from rich.console import Console

from burnjax import train
from burnjax.metrics.loss import Mean
from burnjax.train.display import dashboard, plot
from burnjax.train.history import Monitor
from tests.train.helpers import ONES, learner, scalar, squared_error


@pytest.mark.parametrize("terminal", [False, True])
def test_the_dashboard_shows_only_in_a_terminal(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.setenv(name, str(int(terminal)))
    learner(squared_error, progress=True).fit(scalar(), ONES[:1])
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "loss 0.5000" in printed.err
    assert ("\x1b[" in printed.err) == terminal


@pytest.mark.parametrize("width", [40, 80, 200])
def test_the_dashboard_fits_and_shows_names_as_typed(width):
    console = Console(file=io.StringIO(), width=width, height=24)
    view = dashboard.Dashboard(console, Monitor("valid", "loss", False, 0, None))
    trainer = learner(squared_error, epochs=3, metrics=[Mean("[/b]:x:$")], callbacks=[view])
    trainer.fit(scalar(), ONES, ONES)
    text = console.file.getvalue()
    assert max(map(len, text.splitlines())) <= width
    for part in ("epoch 3/3", "step 9", "[/b]:x:$", "best", "0.0750", "rows/s"):
        assert part in text


def test_curves_are_drawn_where_their_values_lie():
    curves = {"red": [(0, 2), (4, 2)], "blue": [(5, 1), (9, 1)]}
    assert plot.draw(curves, 9, 2).plain == "2.0000 ⠉ \n1.0000  ⣀"


def test_a_curve_keeps_few_points_and_their_means():
    curve = dashboard._Curve()
    for step in range(1024):
        curve.add(step, step)
    assert curve.points == [(end - 1, np.mean(range(end - 8, end))) for end in range(8, 1025, 8)]


def test_tensorboard_gets_each_entry(tmp_path):
    pytest.importorskip("tensorboardX", reason="Needs burnjax[tensorboard].")
    from tensorboardX.proto.event_pb2 import Event

    trainer = learner(squared_error, epochs=2, callbacks=[train.TensorBoard(tmp_path)])
    history, logged = trainer.fit(scalar(), ONES, ONES).history, {}
    for path in tmp_path.iterdir():
        records = io.BytesIO(path.read_bytes())
        while header := records.read(12):
            event = Event.FromString(records.read(int.from_bytes(header[:8], "little") + 4)[:-4])
            logged |= {(each.tag, event.step): each.simple_value for each in event.summary.value}
    assert logged["loss/valid", 6] == pytest.approx(history[-1]["loss"])
    assert logged["rows_per_second", 6] > 0


def test_the_dashboard_plots_each_extra_and_counts_to_max_steps():
    def loss(model, x):
        return squared_error(model, x)._replace(extras={"weight": model.w.value})

    console = Console(file=io.StringIO(), width=80, height=24, color_system="standard")
    view = dashboard.Dashboard(console, Monitor("train", "loss", False, 0, None))
    learner(loss, max_steps=20, callbacks=[view]).fit(scalar(), iter(ONES * 9))
    text = console.file.getvalue()
    assert "step 20/20" in text
    magenta = re.findall(r"\x1b\[35m(.*?)\x1b", text)
    assert f"weight {1 - 0.9**19:.4f}" in magenta
    assert any("\u2800" < dots <= "\u28ff" for dots in magenta)
