import json
import os
from pathlib import Path

import pytest
import yaml
from matplotlib.figure import Figure
from PIL import Image

import framework
from framework.cli import main
from framework.config.command import Command
from tests.runs import COUNTING


def fake_run(folder, returns, *overrides):
    Path(folder).mkdir(parents=True)
    config = Command(["exp=sac", *overrides]).config().to_stored()
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
    lines = [
        {"step": 10 * i, "episode/return": value, "time/total": i / 2}
        for i, value in enumerate(returns, 1)
    ]
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture
def drawn(monkeypatch):
    """Plots, and returns the panels. Rendering is most of the work, so it is done on request."""
    figures, savefig = [], Figure.savefig

    def draw(*words, render=False):
        def save(figure, file, **options):
            figures.append(figure)
            savefig(figure, file, **options) if render else file.touch()

        monkeypatch.setattr(Figure, "savefig", save)
        assert main(["plot", *words]) == 0
        return figures[-1].axes

    return draw


def curves(panel):
    return {line.get_label(): line.get_xydata().T.tolist() for line in panel.lines}


def test_seeds_become_a_mean_with_a_band_and_the_legend_names_what_differs(drawn, capsys):
    fake_run("sweep/a", [1, 2, 3], "seed=0", "algo.lr=0.1")
    fake_run("sweep/b", [3, 6], "seed=1", "algo.lr=0.1", "checkpoint.every=7")
    fake_run("sweep/deeper/c", [5], "seed=0", "algo.lr=0.2")
    (panel,) = drawn("sweep", "sweep/a", render=True)
    assert curves(panel) == {
        "algo.lr=0.1 (2 seeds)": [[10, 20, 30], [2, 4, 3]],
        "algo.lr=0.2": [[10], [5]],
    }
    band = set(map(tuple, panel.collections[0].get_paths()[0].vertices))
    assert band == {(10, 1), (10, 3), (20, 2), (20, 6), (30, 3)}
    assert Image.open(capsys.readouterr().out.strip()).format == "PNG"


def test_runs_that_log_at_other_steps_make_no_trend_of_their_own(drawn):
    for name, first, value in (("a", 10, 1), ("b", 11, 5)):
        fake_run(name, [], "algo.total_steps=20")
        lines = [{"step": first, "x": value}, {"step": first + 10, "x": value, "last": value}]
        Path(name, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    label = "exp=sac env.id=Pendulum-v1 (2 runs)"
    assert list(map(curves, drawn("a", "b", "metric=x,last"))) == [
        {label: [[11, 20, 21], [3, 3, 3]]},
        {label: [[21], [3]]},
    ]


def test_a_run_without_the_metric_is_named_and_has_no_say_in_the_legend(drawn, capsys):
    fake_run("a", [1], "algo.lr=0.1")
    fake_run("b", [1], "algo.lr=0.2")
    fake_run("idle", [], "algo.lr=0.2", "algo.gamma=0.5")
    assert list(curves(drawn("a", "b", "idle")[0])) == ["algo.lr=0.1", "algo.lr=0.2"]
    assert "idle has not logged episode/return" in capsys.readouterr().err


def test_another_plot_does_not_replace_the_learning_curve(drawn):
    fake_run("a", [1])
    for words in ([], ["x=time"], ["metric=time/total"]):
        drawn("a", *words)
    assert len(list(Path("a").glob("*.png"))) == 3


def test_keys_that_follow_from_a_choice_are_not_named(drawn):
    fake_run("a", [1])
    fake_run("b", [1], "buffer=episode")
    fake_run("c", [1], "exp=ppo")
    labels = ["buffer=replay exp=sac", "buffer=episode exp=sac", "buffer=replay exp=ppo"]
    assert list(curves(drawn("a", "b", "c")[0])) == labels


def test_any_metrics_against_time_on_a_run_that_is_writing_a_line(drawn):
    fake_run("odd, $name=1$", [1, 2])
    with Path("odd, $name=1$/metrics.jsonl").open("a") as file:
        file.write('{"step": 25, "eval/return": 7}\n{"step": 30, "episo')
    options = "metric=episode/return,eval/return", "x=time", "to=new/a.svg"
    panels = drawn("odd, $name=1$", *options, render=True)
    assert [[*curves(panel).values()] for panel in panels] == [[[[0.5, 1], [1, 2]]], [[[1], [7]]]]
    assert Path("new/a.svg").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a metric=episode/retrun", "Did you mean 'episode/return'"),
        ("a metrics=x", "Did you mean 'metric'"),
        ("a x=steps", "'x'"),
        ("a to=a.txt", ".png"),
        ("a --json", "key=value"),
        ("nowhere", "not a run"),
        ("x=time", "One PATH"),
        ("empty", "Nothing has been logged"),
    ],
)
def test_mistakes_are_named(words, message, capsys):
    fake_run("a", [1])
    fake_run("empty", [])
    assert main(["plot", *words.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.final_curve
def test_a_finished_run_leaves_its_curve():
    assert Image.open(framework.train(COUNTING) / "curve.png").width > 500


def test_a_live_run_may_remove_a_folder_while_it_is_searched(drawn, monkeypatch):
    fake_run("a", [1, 2])
    (scratch := Path("a", "scratch")).mkdir()
    scandir = os.scandir

    def remove_first(path):
        if Path(path) == scratch:
            scratch.rmdir()
        return scandir(path)

    monkeypatch.setattr(os, "scandir", remove_first)
    assert list(curves(drawn("a")[0]).values()) == [[[10, 20], [1, 2]]]
    assert not scratch.exists()
