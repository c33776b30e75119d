"""examples/language trains from each of its recipes, and draws the plot."""

import math
import runpy
import sys
from pathlib import Path


def test_each_recipe_learns(tmp_path, monkeypatch, capsys):
    script, plot = Path(__file__).parents[1] / "examples/language/train.py", tmp_path / "plot.png"
    monkeypatch.setattr(sys, "argv", [str(script), "--steps", "10", "--plot", str(plot)])
    main = runpy.run_path(str(script))["main"]
    main.__globals__.update(WIDTH=32, LAYERS=1)
    main()
    losses = {x.split()[0]: float(x.split()[2]) for x in capsys.readouterr().out.splitlines()}
    assert list(losses) == ["adamw", "muon", "schedule_free", "soap"]
    assert max(losses.values()) < math.log(256) and plot.stat().st_size
