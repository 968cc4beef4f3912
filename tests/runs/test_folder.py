"""Who may write in a run's folder."""

import errno
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import recurl
from recurl.runs import folder
from recurl.runs.run import Run
from tests.runs.helpers import (
    finished,
    fork,
    run,
    steps_saved,
    train,
)


def test_a_second_thread_is_refused_and_leaves_the_lock_standing(tmp_path):
    train(tmp_path, steps=1)
    with Run.resume(tmp_path, {}), ThreadPoolExecutor() as pool:
        assert "another thread" in str(pool.submit(recurl.resume, tmp_path).exception())
        assert finished(fork(recurl.resume, tmp_path)) == 1
    assert recurl.resume(tmp_path, steps=30).steps >= 30


def test_commands_that_start_together_get_a_folder_each(tmp_path):
    with folder.numbered(tmp_path / "runs/a") as one, folder.numbered(tmp_path / "runs/a") as two:
        assert (one.name, two.name) == ("a-1", "a-2")
    assert not any(tmp_path.iterdir())


def test_a_backup_of_the_folder_leaves_the_lock_standing(tmp_path):
    (tmp_path / "run").mkdir()
    with folder.locked(tmp_path / "run"):
        shutil.copytree(tmp_path / "run", tmp_path / "backup")
        assert finished(fork(lambda: folder.locked(tmp_path / "run").__enter__())) == 1


def test_two_processes_cannot_write_one_run(tmp_path, capfd):
    train(tmp_path)
    with Run.resume(tmp_path, {}):
        assert finished(fork(run, "resume", tmp_path, "--steps", 1000)) == 2
    assert "Another process is training" in capfd.readouterr().err
    assert finished(fork(run, "resume", tmp_path, "--steps", 300)) == 0


def test_the_lock_dies_with_its_process_though_a_forked_worker_lives(tmp_path):
    (started, starting), (released, releasing) = os.pipe(), os.pipe()

    def be_killed():
        with folder.locked(tmp_path):
            if os.fork() == 0:
                os.close(releasing)
                os.write(starting, b".")
                os.read(released, 1)
                os._exit(0)
            os.read(started, 1)
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        holder = fork(be_killed)
        holder.join()  # with a timeout, it would wait for the worker too
        assert holder.exitcode == -signal.SIGKILL
        assert finished(fork(train, tmp_path, steps=1)) == 0
    finally:
        for descriptor in started, starting, released, releasing:
            os.close(descriptor)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_trained_on(tmp_path, monkeypatch, code):
    flock = mock.Mock(side_effect=OSError(code, os.strerror(code)))
    monkeypatch.setattr("fcntl.flock", flock)
    assert train(tmp_path, steps=1) == 0
    assert run("resume", tmp_path, "--steps", 50) == 0
    assert flock.called
    assert steps_saved(tmp_path) >= 50
