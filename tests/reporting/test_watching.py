import numpy as np
import pytest

import recurl
from recurl.reporting import watching
from recurl.settings.common import CORES
from tests.envs import CueRecall
from tests.runs.helpers import ALGORITHMS, register, run, small, train

Image = pytest.importorskip("PIL.Image")


class Painted(CueRecall):
    """Its frame's brightness is its clock."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__(delay=2)
        self.render_mode = render_mode

    def render(self):
        return np.full((4, 4, 3), 50 * self.time, np.uint8)


def test_each_frame_comes_with_the_memory_that_has_read_it():
    agent, observations = recurl.PPO(Painted, **small(core="gru")), []

    class Noting(Painted):
        def __init__(self, render_mode=None):
            super().__init__(render_mode)
            draw = self.draw
            self.draw = lambda *args: observations.append(draw(*args)) or observations[-1]

    moments, rate = watching.play(agent, Noting, 2, 100, seed=0, deterministic=True)
    assert rate == 4
    assert [moment.scene.getpixel((0, 0))[0] for moment in moments] == [0, 50, 100, 150] * 2
    assert moments[3].caption.startswith("episode 1 ended after 3 steps")
    state = None
    for step, moment in enumerate(moments):
        _, state = agent.predict(observations[step], state, step % 4 == 0)
        np.testing.assert_allclose(moment.memory, state["h"].flatten())


@pytest.mark.parametrize("index", range(max(len(ALGORITHMS), len(CORES))))
@pytest.mark.slow
def test_every_algorithm_and_core_makes_a_gif(tmp_path, index):
    algorithm, core = ALGORITHMS[index % len(ALGORITHMS)], CORES[index % len(CORES)]
    train(tmp_path, algorithm=algorithm, core=core, steps=1)
    assert run("watch", tmp_path, "--gif", tmp_path / "a.gif", "--steps", 4) == 0
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 4
        gif.seek(3)
        panel = np.array(gif.convert("RGB"))[40:280, -320:-20]
    assert (panel.std((0, 1)).max() > 5) == (core != "none")


def test_with_no_screen_and_no_frames_the_memory_is_still_saved(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    train(tmp_path, env=register(CueRecall), steps=1)
    assert run("watch", tmp_path, "--episodes", 1) == 0
    assert "only the memory" in capsys.readouterr().err
    assert (tmp_path / "watch.gif").exists()


def test_the_window_shows_each_frame(tmp_path, monkeypatch):
    pygame, shown = pytest.importorskip("pygame"), []
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(watching, "_BLIND_DRIVERS", ())
    monkeypatch.setattr(
        pygame.display, "flip", lambda: shown.append(pygame.display.get_surface().get_at((99, 99)))
    )
    train(tmp_path, env=register(Painted), steps=1)
    assert run("watch", tmp_path, "--episodes", 1, "--fps", 1000) == 0
    assert [colour.r for colour in shown] == [0, 50, 100, 150]
    assert not list(tmp_path.glob("*.gif"))
