"""Every page's code and commands run as written. CONTRIBUTING.md gives the conventions."""

import ast
import inspect
import math
import re
import runpy
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

import recurl
from recurl.auditing.session import Limits
from recurl.cli import main
from recurl.runs.plan import Plan
from recurl.settings import ALGORITHMS, PPOSettings
from recurl.tuning.plan import StudyPlan

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FEW_STEPS = 1_000
BLOCK = re.compile(
    r"(?P<not_run><!-- not run: \S.*? -->\n)?^(?P<indent> *)```(?P<language>\w*)[^\n]*\n"
    r"(?P<code>(?s:.*?))^(?P=indent)```\n(?:\n```text\n(?P<output>(?s:.*?))^```\n)?",
    re.MULTILINE,
)
FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")
# These install things, run this very suite, or measure for minutes.
OTHER_TOOLS = re.compile(r"(make|pip|pytest|python (-m )?benchmarks)\b")


class Block(NamedTuple):
    language: str
    code: str
    output: str
    line: int


def blocks(text):
    return [
        Block(
            found["language"],
            textwrap.dedent(found["code"]),
            found["output"] or "",
            text.count("\n", 0, found.start("code")),
        )
        for found in BLOCK.finditer(text)
        if not found["not_run"]
    ]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """A folder with the examples and a script of the reader's own, and no screen."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = (ROOT / "examples" / "cases" / "1_stored_states_mended.py").read_text()
    (tmp_path / "train.py").write_text(script.replace("range(30)", "range(4)"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    yield
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


def cut_trainings_short(monkeypatch):
    learn, check_plan = recurl.Agent.learn, Plan.__post_init__

    def learn_briefly(agent, steps, **options):
        is_audit = sys._getframe(1).f_globals["__name__"].startswith("recurl.")  # it stops itself
        return learn(agent, min(steps, math.inf if is_audit else FEW_STEPS), **options)

    def plan_briefly(plan):
        check_plan(plan)
        object.__setattr__(plan, "steps", min(plan.steps, FEW_STEPS))

    def study_briefly(plan):
        check_study(plan)
        for name, most in dict(trials=2, steps=1, finalists=1, reruns=1, eval_episodes=1).items():
            object.__setattr__(plan, name, most)

    check_study = StudyPlan.__post_init__
    monkeypatch.setattr(StudyPlan, "__post_init__", study_briefly)
    monkeypatch.setattr(recurl.Agent, "learn", learn_briefly)
    monkeypatch.setattr(Plan, "__post_init__", plan_briefly)


def give_audits_time(monkeypatch):
    """Or their verdict would depend on the machine's load."""
    check = Limits.__post_init__

    def check_and_extend(limits):
        check(limits)
        object.__setattr__(limits, "seconds", max(limits.seconds, 600))

    monkeypatch.setattr(Limits, "__post_init__", check_and_extend)


def run_command(line, monkeypatch):
    words = shlex.split(line, comments=True)
    if not words or OTHER_TOOLS.match(line):
        return
    assert words[0] in ("recurl", "python"), f"Mark this block as not run, and say why: {line}"
    try:
        if words[0] == "recurl":
            sys.exit(main(words[1:]))
        monkeypatch.setattr(sys, "argv", words[1:])
        runpy.run_path(words[1], run_name="__main__")
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    expected = re.search(r"#.*\bstatus (\d+)", line)
    assert status == (int(expected[1]) if expected else 0), line


@pytest.mark.parametrize("page", [p for p in PAGES if "```" in p.read_text("utf-8")], ids=name_of)
@pytest.mark.slow
def test_a_page_runs_from_top_to_bottom(page, readers_folder, monkeypatch, capsys):
    found, names = blocks(page.read_text("utf-8")), {"__name__": "__main__"}
    give_audits_time(monkeypatch)
    if not any(block.output for block in found):
        cut_trainings_short(monkeypatch)
    for block in found:
        if file_name := FILE_NAME.match(block.code):
            Path(file_name[1]).write_text(block.code, "utf-8")
        if block.language in ("python", "py"):
            exec(compile("\n" * block.line + block.code, page, "exec"), names)
        elif block.language in ("sh", "bash", "shell", "console"):
            for line in block.code.replace("\\\n", "").splitlines():
                run_command(line, monkeypatch)
        assert block.output in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere_on_a_code_host(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))  # in code, f[i](x) is a call
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_exported_name():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
    listed = {path.rpartition(".")[2] for path in re.findall(r"^::: (\S+)", text, re.MULTILINE)}
    generated = {algorithm.name for algorithm in ALGORITHMS.values()}
    names = {name for name in recurl.__all__ if not inspect.ismodule(getattr(recurl, name))}
    assert (names | set(recurl.cores.__all__)) - listed - generated == set()


def test_the_defaults_set_side_by_side_are_those_of_both_libraries():
    from sb3_contrib.ppo_recurrent import MlpLstmPolicy, RecurrentPPO

    theirs = {
        **inspect.signature(MlpLstmPolicy).parameters,
        **inspect.signature(RecurrentPPO).parameters,
    }
    text = (ROOT / "docs" / "from-stable-baselines3.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \| `(.+?)` \| `(\w+)` \| `(.+?)` \|", text, re.MULTILINE)
    assert len(rows) > 15
    for their_name, their_default, our_name, our_default in rows:
        assert theirs[their_name].default == ast.literal_eval(their_default), their_name
        assert getattr(PPOSettings(), our_name) == ast.literal_eval(our_default), our_name


def test_a_users_own_algorithm_learns_resumes_and_audits_clean(tmp_path):
    path = ROOT / "examples" / "own_algorithm.py"
    assert len(path.read_text().splitlines()) < 80
    algorithm = runpy.run_path(str(path))["AWR"]
    recurl.train(algorithm("recurl/Counter-v0", seed=0, gamma=0.5), tmp_path / "run", steps=2_000)
    agent = recurl.resume(tmp_path / "run", steps=10_000)
    assert type(agent).__name__ == "AWR"
    assert recurl.evaluate(agent).mean == 10
    assert recurl.audit(agent, seconds=600).verdict == "clean"
