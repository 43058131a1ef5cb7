import json
import shutil

import pytest

from leakguard import Finding
from leakguard.cli import main
from leakguard.records import format
from leakguard.records.folder import LocalFolder
from leakguard.records.sample import Sample
from leakguard.records.writer import Writer
from tests.support import ROOT


def finding(verdict="leak", **fields):
    return Finding("env_runner:1", verdict, "python-object", "mend it", **fields)


def record(folder, *found, iterations=40):
    stream = Writer(LocalFolder(str(folder)), "algorithm")
    stream.write(format.FindingsLine("env_runner:1", 1, found))
    for iteration in range(iterations):
        stream.write(format.SampleLine(Sample("env_runner:1", 1, iteration, 0.0)))
    stream.close()
    return max(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("found", "iterations", "status"),
    [
        ((), 40, 0),
        ((finding("fixed"), finding("bounded", fits=True, holder="a")), 40, 0),
        ((finding(),), 40, 1),
        ((finding("bounded", fits=False),), 10, 1),
        ((), 10, 3),
    ],
)
def test_exit_status(tmp_path, found, iterations, status):
    record(tmp_path, *found, iterations=iterations)
    assert main(["check", str(tmp_path)]) == status


def test_json_has_one_finding_for_each_cause_worst_first(tmp_path, capsys):
    record(tmp_path / "a" / "leakguard", finding("fixed", holder="x"), finding(holder="slow"))
    record(tmp_path / "b", finding(holder="slow"), finding(holder="fast", seconds_to_limit=5.0))
    assert main(["check", tmp_path.as_uri(), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["findings"]
    assert [(f["holder"], f["count"]) for f in found] == [("fast", 1), ("slow", 2), ("x", 1)]
    assert found[1]["seconds_to_limit"] is None


@pytest.mark.parametrize(
    ("location", "message"),
    [("missing", "is not a folder"), (".", "no readable records"), ("nope://a", "cannot read")],
)
def test_bad_input(tmp_path, monkeypatch, capsys, location, message):
    monkeypatch.chdir(tmp_path)
    assert main(["check", location]) == 2
    assert message in capsys.readouterr().err


def test_a_cut_off_record_is_named_and_the_rest_is_shown(tmp_path, capsys):
    file = record(tmp_path, finding(holder="history"))
    file.write_bytes(file.read_bytes()[:-5])
    assert main(["check", str(tmp_path)]) == 1
    out, err = capsys.readouterr()
    assert "history" in out
    assert "still running, or was killed" in out
    assert f"{file} has 1 cut-off" in err


def test_a_newer_format_is_never_called_clean(tmp_path, capsys):
    record(tmp_path, finding("fixed", holder="history"))
    (tmp_path / "leakguard-later.jsonl").write_text('{"format": 99, "all": "different"}\n')
    assert main(["check", str(tmp_path)]) == 2
    out, err = capsys.readouterr()
    assert "history" in out
    assert "record format 99" in err
    assert "Upgrade" in err


def test_names_cannot_steer_the_terminal(tmp_path, capsys):
    record(tmp_path, finding(holder="a\x1b[2J\nb", source="é.py:1", source_text="\x07"))
    main(["check", str(tmp_path)])
    out = capsys.readouterr().out
    assert r"a\x1b[2J\nb" in out
    assert r"é.py:1   \x07" in out


def test_records_of_format_1_open_whole(tmp_path, capsys):
    shutil.copytree(ROOT / "tests" / "data" / "format-1", tmp_path / "run")
    assert main(["check", str(tmp_path), "--json"]) == 1
    out, err = capsys.readouterr()
    expected = json.loads((tmp_path / "run" / "findings.json").read_text())["findings"]
    found = json.loads(out)["findings"]
    assert [{key: f[key] for key in e} for f, e in zip(found, expected, strict=True)] == expected
    assert err == ""
