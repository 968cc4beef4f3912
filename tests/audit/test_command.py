"""`recurl audit`, and what it prints and writes."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import recurl
from recurl.auditing import Finding, GradientMap, Report
from recurl.auditing.page import RED, fragment
from recurl.cli import main
from tests.audit.test_examples import CASES

BRIEFLY = ["--updates", "2", "--episodes", "2", "--seconds", "600"]
LEAKY = GradientMap([[1, 0, 0], [0.5, 1, 0], [0, 0.1, 1]], [0, 1, 2], episode_starts=[0, 2])


@pytest.mark.slow
def test_a_faulty_script_in_a_process_of_its_own(tmp_path):
    script = CASES / "1_stored_states_broken.py"
    command = [
        sys.executable,
        "-m",
        "recurl",
        "audit",
        script,
        "--json",
        "a.json",
        "--html",
        "a.html",
    ]
    done = subprocess.run([*command, *BRIEFLY], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    report = json.loads((tmp_path / "a.json").read_text())
    assert (report["verdict"], report["gradient_reach"]) == ("faulty", 1)
    (finding,) = report["findings"]
    assert (finding["code"], finding["severity"]) == ("no-bptt", "fault")
    assert finding["file"] == str(script)
    assert finding["source"] == script.read_text().splitlines()[finding["line"] - 1].strip()
    assert any("h = cell(" in line["source"] for line in (finding, *finding["related"]))
    assert "no-bptt" in done.stdout
    assert "<svg" in (tmp_path / "a.html").read_text()


@pytest.mark.slow
def test_a_saved_agent_is_clean(tmp_path, capsys):
    recurl.PPO("CartPole-v1", num_envs=2, rollout_length=16, epochs=1, seed=0).save(
        tmp_path / "run"
    )
    assert main(["audit", str(tmp_path / "run"), *BRIEFLY]) == 0
    assert "CLEAN" in capsys.readouterr().out


@pytest.mark.parametrize("ending", ["", "sys.exit(0)", "sys.exit(2)", "raise OSError('[bold]')"])
def test_a_script_gets_its_arguments_and_its_ending_is_not_the_audit_s(
    tmp_path, capfd, monkeypatch, ending
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "s.py").write_text(
        f"import os, sys\nos.chdir('elsewhere')\nprint(__name__, sys.argv[1:])\n{ending}"
    )
    assert main(["audit", "s.py", "--json", "a.json", "--", "--json", "--", "a_b"]) == 3
    out = capfd.readouterr().out
    assert "__main__ ['--json', '--', 'a_b']" in out
    assert ("[bold]" in out, "status 2" in out) == ("bold" in ending, "2" in ending)
    assert json.loads((tmp_path / "a.json").read_text())["verdict"] == "unchecked"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["missing.py"], "no script or run"),
        (["notes.txt"], "no Python script"),
        (["."], "no saved agent"),
        ([".", "--cell", "Mine"], "for a script"),
        (["notes.txt", "--json", "no/such/folder.json"], "Cannot write"),
        (["notes.txt", "--updates", "0"], "--updates"),
    ],
)
def test_a_bad_call_is_refused(tmp_path, monkeypatch, capsys, argv, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("not a program at all")
    assert main(["audit", *argv]) == 2
    assert message in capsys.readouterr().err


def test_the_pictures_mark_episode_starts_and_the_gradient_that_crosses_one():
    lines = [line.split()[-1] for line in str(Report(gradient_map=LEAKY)).splitlines()[-5:-2]]
    assert lines == ["█", "██", "·X█"]
    picture = ElementTree.fromstring(f"<div>{fragment(LEAKY)}</div>")
    red = [cell.findtext("title") for cell in picture.iter("rect") if cell.get("fill") == RED]
    assert red == ["loss 2, input 1: 1.0e-01"]
    assert len(list(picture.iter("path"))) == 2


def test_a_user_s_text_stays_text_on_the_page():
    text = "<script>alert(1)</script>"
    finding = Finding("nan-loss", "fault", text, text, 1, text)
    page = Report(text, [finding], [text], parameters_without_gradient=[text]).to_html()
    assert "<script" not in page
    assert "http" not in page


@pytest.mark.skipif(sys.platform == "win32", reason="it has no /dev/stdout")
@pytest.mark.slow
@pytest.mark.parametrize("is_piped", [True, False])
def test_json_on_standard_output_stands_alone(tmp_path, is_piped):
    (tmp_path / "s.py").write_text("print('from the script')")
    command = [sys.executable, "-m", "recurl", "audit", "s.py", "--json", "/dev/stdout"]
    with (tmp_path / "out").open("wb") as file:
        out = subprocess.PIPE if is_piped else file
        done = subprocess.run(command, cwd=tmp_path, stdout=out, stderr=subprocess.PIPE)
    assert json.loads(done.stdout or (tmp_path / "out").read_bytes())["verdict"] == "unchecked"
    assert b"from the script" in done.stderr
    assert b"UNCHECKED" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only it has /dev/full")
def test_a_full_disk_is_named(tmp_path, capsys):
    (tmp_path / "s.py").write_text("")
    assert main(["audit", str(tmp_path / "s.py"), "--json", "/dev/full"]) == 2
    printed = capsys.readouterr()
    assert "No space left" in printed.err
    assert "UNCHECKED" in printed.out
