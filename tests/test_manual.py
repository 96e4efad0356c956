"""Runs the manual's examples, page by page, with training cut short."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import yaml

import framework
from framework.cli import main
from framework.config.command import COMMANDS
from framework.config.files import ConfigFiles
from framework.config.nested import flatten
from tests.runs import ROOT, metrics

SLOW = "actors", "several-ranks", "export-a-policy", "plot-and-inspect"
# The library's own pages are run by the library's tests.
PAGES = [
    pytest.param(page, marks=[pytest.mark.slow] * (page.stem in SLOW))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("howto/*.md")))
    if "framework" in page.read_text()
]


def blocks(page):
    """Writes the blocks that begin with a file's name, and yields the others."""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if named := re.match(r"(?:#!.*\n)?# (\S+\.(py|yaml|sbatch))\n", text):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(text)
        else:
            yield language, text


@pytest.fixture(autouse=True)
def _forget_the_pages_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = dict(gym.registry)
    yield
    for path in Path.cwd().glob("*.py"):
        sys.modules.pop(path.stem, None)
        for name in gym.registry.keys() - before.keys():
            if getattr(gym.registry[name].entry_point, "__module__", None) == path.stem:
                del gym.registry[name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("datasets").absolute()))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    examples = list(blocks(page))
    assert examples
    for language, text in examples:
        if language == "python":
            exec(text, {})
            continue
        for line in text.splitlines():
            words = shlex.split(line.removeprefix("./in-venv "), comments=True)
            if words[:3] == ["python", "-m", "framework"]:
                short = [] if words[3] in COMMANDS else ["dry_run=True", "eval.episodes=1"]
                assert main(words[3:] + short) == 0, line
            elif words == ["pip", "install", "."]:
                pass  # test_packaging.py does that
            elif words[0] == "python":
                monkeypatch.setattr(sys, "argv", words[1:])
                runpy.run_path(words[1])
            else:
                assert line in (ROOT / ".ci" / "run").read_text()


@pytest.mark.slow
def test_the_manuals_own_algorithm_learns():
    list(blocks(ROOT / "howto" / "own-algorithm.md"))
    run = framework.train(["--config-dir", "my_configs", "algo=dqn", "env=cartpole"])
    assert metrics(run)[-1]["eval/return"] > 100  # a random policy gets about 22


def test_every_link_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("howto/*.md"), *ROOT.glob("docs/**/*.md")):
        for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name}: {file}"
            if heading:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert heading in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_reference_has_every_key_and_the_true_defaults():
    page, files = (ROOT / "docs" / "config.md").read_text(), ConfigFiles()
    listed = dict(re.findall(r"(?m)^\| `([\w.]+)` \| `(.*?)` \|", page))
    defaults = flatten(files.compose({})) | {"env.kwargs": {}}
    for key in (key for key in defaults if not key.startswith("choices.")):
        assert yaml.safe_load(listed[key]) == defaults[key], key
    for group in ("algo", "buffer"):
        for option in files.options(group):
            for key in flatten(files.inherited(group, option)):
                assert f"`{group}.{key}`" in page
