"""Every example in the README and the manual. `test_programs.py` runs the demo."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from leakguard.settings import Settings, load_settings
from tests.support import ROOT, ours, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(f"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
    ]


@pytest.mark.parametrize("code", examples("python"))
def test_a_program_runs(code, local_only, tmp_path):
    shutil.copy(Path.home() / "ray_bootstrap_config.yaml", tmp_path)
    (tmp_path / "example.py").write_text(code)
    runner = ("-m", "pytest") if "def test_" in code else ()
    variables = {"HOME": str(tmp_path), "RAY_OVERRIDE_RESOURCES": '{"CPU": 3}'}
    done = python(*runner, "example.py", cwd=tmp_path, env=variables)
    assert not [line for line in ours(done.stderr) if "is now off" in line]


@pytest.mark.parametrize("code", examples("yaml"))
def test_settings_load(code, tmp_path):
    (tmp_path / "settings.yaml").write_text(code)
    assert load_settings(config=tmp_path / "settings.yaml") != Settings()


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "leakguard", folder / "leakguard", ignore=lambda *_: ["__pycache__"])
    shutil.copy(ROOT / "README.md", folder)
    # pip would do nothing for the version that is installed already.
    project = re.sub(r'(?m)^(version = ".*)"', r'\1+test"', (ROOT / "pyproject.toml").read_text())
    (folder / "pyproject.toml").write_text(project)
    author = "-c user.name=test -c user.email=test@localhost -c commit.gpgsign=false"
    for command in ("init", "add .", f"{author} commit --message test"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize(
    "command",
    sorted({c for page in PAGES for c in re.findall(r"pip install [^`\n]*", page.read_text())}),
)
def test_an_install_command_works(command, checkout, tmp_path):
    """With no index, so what it depends on must be installed here already."""
    words = shlex.split(re.sub("/?path/to/leakguard", str(checkout), command))
    offline = ("--no-index", "--no-build-isolation", "--dry-run")
    done = python("-m", *words, *offline, cwd=checkout)
    assert "does not provide the extra" not in done.stderr
    assert "Would install leakguard-ray" in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
