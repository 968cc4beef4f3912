"""Two nodes on loopback. They cannot import from the driver's folder, which has the env."""

import os
import sys
import time

import pytest

import recurl
from recurl.pools.shipping import Shipment
from recurl.runs.logs import read_metrics
from tests.cluster import Cluster
from tests.runs.helpers import assert_same_run, fork, run, steps_saved
from tests.tuning.helpers import flags, trials_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the driver is a fork")

ENV = '''
import os, pathlib, time
import gymnasium as gym

class Shipped(gym.Wrapper):
    """While the file `trap` exists, node 1 stalls after some steps, and says so."""

    def __init__(self, table, trap):
        super().__init__(gym.make("CartPole-v1"))
        self.wage, self.trap, self.steps = float(open(table).read()), pathlib.Path(trap), 0

    def step(self, action):
        from shipped_helper import doubled

        self.steps += 1
        if self.trap.exists() and self.steps > 60:
            if os.environ.get("NODE") == "1":
                self.trap.write_text("sprung")
            while self.trap.exists():
                time.sleep(0.05)
        observation, _, *rest = self.env.step(action)
        return observation, doubled(self.wage), *rest
'''


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "shipped_env.py").write_text(ENV)
    (tmp_path / "shipped_helper.py").write_text("def doubled(x): return 2 * x")
    (tmp_path / "wage.txt").write_text("1.5")
    (tmp_path / "secret").with_suffix(".txt").write_text("stays here")
    (tmp_path / "space.yaml").write_text("space: {gamma: [0.5, 0.9]}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield "shipped_env:Shipped", "--env-kwargs", "table=wage.txt", f"trap={tmp_path / 'trap'}"
    for name in "shipped_env", "shipped_helper":
        sys.modules.pop(name, None)


def wait_until(condition, driver):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        assert driver.is_alive() or condition()
        time.sleep(0.05)


def test_only_the_envs_modules_and_the_files_that_its_arguments_name_travel(project, tmp_path):
    (tmp_path / "launcher_only.py").write_text("KEY = 'secret.txt'")
    (tmp_path / "data").mkdir()
    for name in "data/prices.csv", "data/id_rsa", "data/credentials.json", "account.json":
        (tmp_path / name).write_text("1")
    __import__("launcher_only")
    arguments = {"table": "wage.txt", "more": [{"folder": "data"}], "key_file": "account.json"}
    files = Shipment.of(arguments, ["shipped_env"]).files
    del sys.modules["launcher_only"]
    assert set(files) == {"shipped_env.py", "shipped_helper.py", "wage.txt", "data/prices.csv"}


def test_a_function_of_the_script_takes_its_imports_along_and_no_file_that_it_names(project):
    script = {"__name__": "__main__"}
    exec("def make():\n import shipped_env\n open('space.yaml')", script)
    assert set(Shipment.of({}, work=script["make"]).files) == {
        "shipped_env.py",
        "shipped_helper.py",
    }


@pytest.mark.slow
def test_a_cluster_gives_the_results_of_one_machine_though_a_node_dies(project, tmp_path):
    study = "tune", *project, "--config=space.yaml", *flags(trials=2, jobs=None)
    plain = flags(finalists=None, reruns=None, jobs=None, seed=None, steps=200)
    seeds = "train", *project, *plain, "--checkpoint-every=32"
    trap, out = tmp_path / "trap", tmp_path / "seeds"
    assert run(*study, "--out=here", "--jobs=1") == run(*seeds, "--seed=1", "--out=alone") == 0

    def drive(address):
        import ray

        ray.init(address)  # one connection, so that both commands use the same workers
        status = run(*study, "--out=there", "--ray", address)
        trap.touch()
        return status or run(*seeds, "--seeds", 0, 1, "--out=seeds", "--ray", address)

    with Cluster(1, 1) as cluster:
        driver = fork(drive, cluster.address)
        try:
            wait_until(lambda: trap.exists() and trap.read_text(), driver)
            wait_until(lambda: all(steps_saved(out / f"seed-{n}") >= 96 for n in (0, 1)), driver)
            cluster.kill(1)
            os.remove(trap)
            wait_until(lambda: not driver.is_alive(), driver)
        finally:
            driver.kill()
    assert driver.exitcode == 0
    assert trials_of(tmp_path / "there") == trials_of(tmp_path / "here")
    assert (tmp_path / "there/best.json").read_text() == (tmp_path / "here/best.json").read_text()
    assert_same_run(out / "seed-1", tmp_path / "alone")
    assert recurl.load(out / "seed-0").steps == read_metrics(out / "seed-0")[-1]["steps"] >= 200
