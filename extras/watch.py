"""A GIF of play beside the network's value of each state, after figure 3 of Mnih et al. 2013.

python extras/watch.py RUN/best.pt --out play.gif
python extras/watch.py RUN/best.pt --live
"""

import argparse
from contextlib import suppress
from itertools import islice

import numpy as np
import rollout
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

import dqn

HEIGHT, CHART_WIDTH = 420, 480  # pixels


def draw_chart(
    trajectory: list[rollout.RolloutStep],
) -> tuple[Image.Image, list[tuple[float, float]]]:
    """The whole value curve in grey, and the pixel coordinates of each step on it."""
    figure = Figure(figsize=(CHART_WIDTH / 100, HEIGHT / 100), dpi=100, layout="constrained")
    canvas, axes = FigureCanvasAgg(figure), figure.subplots()
    values, rewards = np.array([(step.value, step.reward) for step in trajectory]).T
    axes.plot(values, color="lightgrey")
    for mask, marker, color, label in [
        (rewards > 0, "^", "C2", "reward"),
        (rewards < 0, "v", "C3", "penalty"),
    ]:
        if 0 < mask.mean() < 0.5:  # A reward at every step is not worth marking.
            axes.plot(
                np.flatnonzero(mask), values[mask], marker, color=color, label=label, markersize=9
            )
            axes.legend(loc="lower right")
    axes.set(title="Predicted value: max Q(s, a)", xlabel="step")
    axes.spines[["top", "right"]].set_visible(False)
    canvas.draw()
    points = [(x, HEIGHT - y) for x, y in axes.transData.transform(list(enumerate(values)))]
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"), points


def make_palette(frames: list[Image.Image]) -> Image.Image:
    """One palette for all frames, so that the GIF stores only what changes between them.

    It is built from every frame, because a small object's colour may be in only a few.
    """
    pixel_count = frames[0].width * frames[0].height
    colors = {color for frame in frames for _, color in frame.getcolors(pixel_count) or ()}
    samples = np.array([list(colors)], "uint8")
    return Image.fromarray(samples).quantize(255, Image.Quantize.MAXCOVERAGE)


def draw_frames(trajectory: list[rollout.RolloutStep]) -> list[Image.Image]:
    chart, points = draw_chart(trajectory)
    height, width, _ = trajectory[0].screen.shape
    width, frames = width * HEIGHT // height, []
    for index, step in enumerate(trajectory):
        ImageDraw.Draw(chart).line(points[max(0, index - 1) : index + 1], fill="#1f77b4", width=3)
        frame = Image.new("RGB", (width + CHART_WIDTH, HEIGHT))
        frame.paste(Image.fromarray(step.screen).resize((width, HEIGHT), Image.Resampling.NEAREST))
        frame.paste(chart, (width, 0))
        frames.append(frame)
    palette = make_palette(frames)
    return [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]


def show_play(agent: dqn.Agent, args: argparse.Namespace) -> None:
    if args.live:
        with suppress(KeyboardInterrupt):
            for _ in rollout.play_steps(agent, agent.config.eval_epsilon, "human"):
                pass
        return
    write_gif(agent, args.out, args.steps)
    print(f"wrote {args.out}")


def write_gif(agent: dqn.Agent, path: str, steps: int = 300) -> None:
    trajectory = list(islice(rollout.play_steps(agent, agent.config.eval_epsilon), steps))
    first_frame, *other_frames = draw_frames(trajectory)
    with dqn.convert_errors(f"--out {path}", (OSError, ValueError, KeyError)):
        first_frame.save(path, save_all=True, append_images=other_frames, duration=60, loop=0)


def main(argv: list[str] | None = None) -> None:
    parser = rollout.make_parser(__doc__, "play.gif", steps=300)
    parser.add_argument("--live", action="store_true", help="play in a window until Ctrl-C instead")
    rollout.run_script(show_play, parser.parse_args(argv))


if __name__ == "__main__":
    main()
