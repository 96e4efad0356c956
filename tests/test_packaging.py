import os
import shutil
import subprocess
import sys

import pytest

from tests.runs import ROOT, steps


@pytest.mark.slow
def test_the_wheel_runs_the_main_job_beside_a_users_own_folders(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT, source, ignore=ignored)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    top_level = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert top_level == {"framework", "sheeprl_buffers"}
    for folder in ("sheeprl_buffers", "framework", "algos", "configs"):
        installed = site / folder if folder in top_level else site / "framework" / folder
        for path in (*(source / folder).rglob("*.py"), *(source / folder).rglob("*.yaml")):
            assert (installed / path.relative_to(source / folder)).exists()

    for name in ("algos", "configs"):
        (work / name).mkdir(parents=True)
        (work / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    job = ["exp=dreamer_v3", "buffer.memmap=True", "dry_run=True", "run_dir=run"]
    result = subprocess.run(
        [sys.executable, "-m", "framework", *job],
        cwd=work,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert steps(work / "run")
