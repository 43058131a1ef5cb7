"""Every example in the README and the manual."""

import re
import shutil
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
