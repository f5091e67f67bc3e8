import numpy as np
import pytest
import rollout
import watch
from helpers import PONG, make_config
from PIL import Image, ImageSequence
from torch import nn

import dqn


class SmallNetwork(nn.Sequential):
    def __init__(self, config, shape, n_actions):
        super().__init__(nn.Linear(shape[0], 3), nn.Tanh(), nn.Linear(3, n_actions))


class SmallAgent(dqn.Agent):
    network_class = SmallNetwork


def read_frames(path="play.gif"):
    with Image.open(path) as gif:
        return [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]


@pytest.fixture
def pong_run():
    dqn.train(make_config(env=PONG, steps=5, eval_episodes=0))
    return "run"


def test_both_halves_of_the_gif_move(pong_run):
    watch.main([pong_run, "--steps", "30"])
    frames = read_frames()
    is_changed = (frames[0] != frames[-1]).any(axis=(0, 2))
    assert len(frames) > 25
    assert is_changed[:320].any() and is_changed[320:].any()


def test_gif_shows_lasers_that_are_in_only_the_earlier_frame():
    pairs = []

    class Shooter(dqn.Agent):
        @staticmethod
        def make_env(config, training, **options):
            Shooter.env = dqn.make_env(config, training, **options)
            return Shooter.env

        def act(self, state, epsilon, rng):
            pairs.append(self.env.get_wrapper_attr("screens"))
            return 1  # FIRE

    config = make_config(env="SpaceInvadersNoFrameskip-v4", noop_max=0)
    watch.write_gif(Shooter(config, (4, 84, 84), 6), "play.gif", steps=60)

    laser_color = [142, 142, 142]
    laser_pixel_count = 0
    for frame, (earlier, later) in zip(read_frames(), pairs, strict=True):
        is_flickering = (earlier == laser_color).all(axis=2) & (later == 0).all(axis=2)
        laser_pixel_count += is_flickering.sum()
        screen = frame[::2, :320:2]  # The GIF doubles its size.
        assert (abs(screen[is_flickering] - laser_color) <= 16).all()
    assert laser_pixel_count > 0


def test_color_of_a_single_frame_is_in_the_palette():
    screens = np.zeros((40, 42, 42, 3), "uint8")
    screens[1, 0, 0] = [255, 0, 255]
    frames = watch.draw_frames([rollout.RolloutStep(screen, None, 0, 0) for screen in screens])
    assert frames[1].convert("RGB").getpixel((0, 0)) == (255, 0, 255)


def test_live_plays_in_a_window_until_ctrl_c(pong_run, monkeypatch):
    is_displayed = []

    def interrupt_third_step(self, action, step=dqn.FrameSkip.step):
        is_displayed.append(self.unwrapped.ale.getBool("display_screen"))
        if len(is_displayed) == 3:
            raise KeyboardInterrupt
        return step(self, action)

    monkeypatch.setattr(dqn.FrameSkip, "step", interrupt_third_step)
    watch.main([pong_run, "--live"])
    assert is_displayed == [True] * 3


def test_another_network_needs_its_agent():
    dqn.train(make_config(), SmallAgent)
    with pytest.raises(SystemExit, match="--agent"):
        watch.main(["run", "--steps", "5"])
    watch.main(["run", "--steps", "5", "--agent", f"{__name__}:SmallAgent"])
    assert len(read_frames()) == 5


def test_missing_network_and_invalid_output_path_are_named():
    with pytest.raises(SystemExit, match="nothing.pt"):
        watch.main(["nothing.pt"])
    dqn.train(make_config())
    with pytest.raises(SystemExit, match="--out"):
        watch.main(["run", "--steps", "2", "--out", "missing/play.gif"])
