import json
import os
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pytest

from recurl.reporting.chart import Line, band, chart
from recurl.reporting.groups import read_groups
from tests.runs.helpers import ALGORITHMS, run, train

HOSTILE = "<img src=x onerror=alert(1)>\"'&amp;"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs")
    for seed in 0, 1:
        train(path / "gru" / f"seed-{seed}", seed=seed, eval_every=100, eval_episodes=1)
    train(path / HOSTILE, core="lstm")
    shutil.copytree(path / HOSTILE, odd := path / "odd")
    config = json.loads((odd / "config.json").read_text())
    (odd / "config.json").write_text(json.dumps(config | {"env": HOSTILE, "algo": HOSTILE}))
    (odd / "metrics.jsonl").unlink()
    (odd / "metrics.csv").write_text(
        "steps,return,</svg><img>,lost\n5,inf,1e308,nan\n9,2,-1e308,\n"
    )
    assert run("report", path) == 0
    return path


@pytest.mark.slow
def test_seeds_are_grouped_and_labelled_by_what_differs(runs):
    groups = read_groups([runs / "gru", runs / HOSTILE, runs / "gru" / "seed-1"])
    assert [(group.label, len(group.records)) for group in groups] == [
        ("ppo, core=gru", 2),
        ("ppo, core=lstm", 1),
    ]


def test_a_band_spans_the_seeds_only_while_all_of_them_ran():
    seeds = [(np.array([0, 10, 20]), np.array([0, 10, 0])), (np.array([0, 15]), np.array([6, 0]))]
    expected = [0, 10, 15], [0, 2, 0], [3, 6, 2.5], [6, 10, 5]
    np.testing.assert_allclose(band(seeds), expected)


def test_points_lie_where_the_axes_say():
    svg = chart("", [Line("", "red", "", [(np.array([0, 2000]), np.array([10, 40]))])], 500, 300)
    labels = re.findall(r'<text x="([\d.]+)" y="([\d.]+)"[^>]*>([^<]+)', svg)
    place = {text: (float(x), float(y) - 4) for x, y, text in labels}
    points = re.findall(r"[\d.]+", re.search(r'<polyline points="([^"]+)', svg)[1])
    expected = [place["0"][0], place["10"][1], place["2k"][0], place["40"][1]]
    assert list(map(float, points)) == pytest.approx(expected)


@pytest.mark.slow
def test_the_page_has_every_part_and_needs_nothing_else(runs):
    text = (runs / "report.html").read_text()
    for part in "Return in evaluation", "value_loss", "Steps a second", "hidden_size", "loss step":
        assert part in text
    assert "<polygon" in text
    assert not re.search(r"<(img|script|link)|url\(|[ ,\"](nan|inf)", text)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
@pytest.mark.slow
def test_a_browser_draws_it_and_names_stay_text(runs, tmp_path):
    # The page allows no script, so it is measured from one that frames it, at a phone's width too.
    (probe := tmp_path / "probe.html").write_text(f"""
<iframe src="{(runs / "report.html").as_uri()}" width="1100" height="900"></iframe><pre></pre>
<script>onload = () => {{
  const frame = document.querySelector("iframe"), page = frame.contentDocument;
  const drawn = () => [...page.querySelector("figure").querySelectorAll("polyline")]
    .filter(line => line.getBoundingClientRect().width > 500).length;
  const spills = () => page.documentElement.scrollWidth > page.documentElement.clientWidth;
  const seen = {{lines: [drawn()], spills: [spills()], images: page.images.length}};
  seen.headings = [...page.querySelectorAll("h1")].map(heading => heading.textContent);
  page.querySelector("input").click();
  seen.lines.push(drawn());
  frame.width = 380;
  seen.spills.push(frame.offsetWidth && spills());
  document.querySelector("pre").textContent = JSON.stringify(seen);
}}</script>""")
    options = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    options += ["--disable-component-update", "--disable-sync", "--disable-quic"]
    options += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"]
    options += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *options, "--dump-dom", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert json.loads(unescape(re.search("<pre>(.*?)</pre>", dom)[1])) == {
        "lines": [4, 3],  # two seeds, their mean, and the LSTM until it is switched off
        "spills": [False, False],
        "images": 0,
        "headings": ["recurl/CartPoleNoVel-v0", HOSTILE],
    }


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.slow
def test_every_algorithm_gets_curves_and_a_gradient_map(tmp_path, algorithm):
    train(tmp_path, algorithm=algorithm, steps=80, env_kwargs="max_episode_steps=9")
    assert run("report", tmp_path) == 0
    text = (tmp_path / "report.html").read_text()
    assert "gradient_norm" in text
    assert "says: clean" in text
    assert "loss step" in text


@pytest.mark.slow
def test_a_run_before_its_first_update_has_a_page_too(runs, tmp_path, capsys):
    shutil.copytree(runs / HOSTILE, young := tmp_path / "young")
    (young / "metrics.jsonl").write_text("")
    assert run("report", young, "--no-audit", "--out", tmp_path / "page.html") == 0
    assert "No episode has ended yet" in (tmp_path / "page.html").read_text()
    assert run("report", tmp_path / "absent") == 2
    assert "There is no folder" in capsys.readouterr().err
