"""A t-SNE map of the last hidden layer, coloured by value, after figure 4 of Mnih et al. 2015.

    python extras/tsne.py RUN/best.pt --out tsne.png

Half the states come from the network's own play and half from a random player's. Where the two mix,
the network's representation generalises to states that its own policy would not have reached.
"""

import argparse
from itertools import islice
from typing import Any

import numpy as np
import rollout
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

import dqn

LETTERS = "ABCDEF"  # one for each screen shown


def draw_figure(
    policy_steps: list[rollout.RolloutStep], random_steps: list[rollout.RolloutStep], seed: int
) -> Figure:
    steps = policy_steps + random_steps
    features = np.array([step.features for step in steps])
    values = np.array([step.value for step in steps])
    model = TSNE(perplexity=min(30, len(policy_steps)), init="random", random_state=seed % 2**32)
    points = model.fit_transform(features)

    figure = Figure(figsize=(11, 7), layout="constrained")
    layout = [["map", left, right] for left, right in zip(LETTERS[::2], LETTERS[1::2], strict=True)]
    panels = figure.subplot_mosaic(layout, width_ratios=[4.5, 1, 1])  # type: ignore[arg-type]
    chart = panels["map"]
    for rows, marker, label in [
        (slice(len(policy_steps)), "o", "own play"),
        (slice(len(policy_steps), None), "x", "random play"),
    ]:
        markers = chart.scatter(
            points[rows, 0], points[rows, 1], s=12, c=values[rows], marker=marker, lw=0.8
        )
        markers.set_clim(values.min(), values.max())
        chart.scatter([], [], color="grey", marker=marker, label=label)
    chart.legend(loc="upper right")
    figure.colorbar(
        markers, ax=chart, label="value: max Q(s, a)", location="bottom", shrink=0.6, pad=0.01
    )
    chart.set_title("t-SNE of the last hidden layer")

    for letter, target_value in zip(
        LETTERS, np.linspace(values.max(), values.min(), len(LETTERS)), strict=True
    ):
        index = np.abs(values - target_value).argmin()
        box, arrow = {"boxstyle": "circle", "facecolor": "white"}, {"arrowstyle": "-"}
        chart.annotate(
            letter, points[index], (15, 15), textcoords="offset points", bbox=box, arrowprops=arrow
        )
        panels[letter].imshow(steps[index].screen)
        panels[letter].set_title(f"{letter}: value {values[index]:.2f}", fontsize=10)
    for panel in panels.values():
        panel.set_axis_off()
    return figure


def write_figure(agent: Any, args: argparse.Namespace) -> None:
    policy_steps, random_steps = (
        list(islice(rollout.play_steps(agent, epsilon), args.steps))
        for epsilon in (agent.config.eval_epsilon, 1)
    )
    figure = draw_figure(policy_steps, random_steps, agent.config.seed)
    with dqn.convert_errors(f"--out {args.out}", (OSError, ValueError)):
        figure.savefig(args.out)
    print(f"wrote {args.out}")


def main(argv: list[str] | None = None) -> None:
    rollout.run_script(
        write_figure, rollout.make_parser(__doc__, "tsne.png", steps=1500).parse_args(argv)
    )


if __name__ == "__main__":
    main()
