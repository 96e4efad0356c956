"""The wheel, the sdist and a git URL. They install with no download, beside our dependencies."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.runs import ROOT, steps

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
INSTALLED_AS = {
    "sheeprl_buffers": "sheeprl_buffers",
    "framework": "framework",
    "algos": "framework/algos",
    "configs": "framework/configs",
}


def versions(requirements, operator):
    return {
        requirement.name: next(
            (Version(s.version) for s in requirement.specifier if s.operator == operator), None
        )
        for requirement in map(Requirement, requirements)
    }


def test_the_oldest_constraints_are_the_lower_bounds():
    lines = (ROOT / "constraints-oldest.txt").read_text().splitlines()
    pins = [line for line in lines if not line.startswith("#")]
    assert versions(pins, "==") == versions(PROJECT["dependencies"], ">=")


def test_every_extra_has_lower_bounds_and_is_documented():
    page = (ROOT / "docs" / "install.md").read_text()
    for extra, requirements in PROJECT["optional-dependencies"].items():
        assert extra == "dev" or all(versions(requirements, ">=").values()), extra
        assert f"\n| `{extra}` |" in page


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def names(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix() for path in files}


def build(kind, source, folder):
    run(sys.executable, "-c", f"import setuptools.build_meta as b; b.build_{kind}('.')", cwd=source)
    [built] = source.glob("*.whl" if kind == "wheel" else "*.tar.gz")
    return shutil.move(built, folder)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, as a repository of one commit."""
    source = tmp_path_factory.mktemp("packaging") / "source"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "runs", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=ignored)
    # No hook or signing key of the developer's, and no pointer to their repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run(*git, *words, cwd=source, env=env)
    return source


@pytest.fixture(scope="module")
def sdist(source):
    return build("sdist", source, source.parent)


@pytest.fixture(scope="module")
def wheel(source):
    return build("wheel", source, source.parent)


@pytest.fixture(scope="module")
def git_url(source):
    return f"git+{source.as_uri()}"


def install(origin, site):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, origin)
    return site


@pytest.mark.slow
def test_the_sdist_has_the_manual_and_no_stray_tests(sdist):
    with tarfile.open(sdist) as archive:
        top_level = {name.split("/")[1] for name in archive.getnames() if "/" in name}
    assert top_level >= {"LICENSE", "README.md", "constraints-oldest.txt", "docs", "howto"}
    assert not top_level & {"benchmarks", "build", "tests"}


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "sdist", "git_url"])
def test_an_install_has_every_file_and_nothing_else(origin, source, request, tmp_path):
    site = install(request.getfixturevalue(origin), tmp_path / "site")
    [info] = site.glob("*.dist-info")
    assert (info / "licenses" / "LICENSE").is_file()
    installed = {name for name in names(site) if not name.startswith(info.name)}
    assert installed >= {"framework/py.typed", "sheeprl_buffers/py.typed"}
    assert installed == {
        f"{target}/{name}"
        for folder, target in INSTALLED_AS.items()
        for name in names(source / folder)
    }


@pytest.mark.slow
def test_an_install_runs_the_main_job_beside_a_users_folders(wheel, tmp_path):
    """The wheel stands for the other origins, which install the same files."""
    site = install(wheel, tmp_path / "site")
    for name in "algos", "configs":
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
        (tmp_path / name / "config.yaml").write_text("the wrong config: [")
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"},
    }
    # An editable install of the checkout must not stand in for this one.
    found = run(sys.executable, "-c", "import framework; print(*framework.__path__)", **options)
    assert found.stdout.strip() == str(site / "framework")
    job = ["exp=dreamer_v3", "buffer.memmap=True", "dry_run=True", "run_dir=run"]
    assert run(sys.executable, "-m", "framework", *job, **options).stderr == ""
    assert steps(tmp_path / "run")
