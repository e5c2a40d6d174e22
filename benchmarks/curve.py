"""Draws the README's learning curves, docs/curve.png, from the runs that learning.py left in benchmarks/results."""

from pathlib import Path

import numpy as np
from learning import CELLS, median
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

HERE = Path(__file__).parent
SHOWN = {
    "ppo/CartPole-v1": "PPO on CartPole",
    "sac/Pendulum-v1": "SAC on Pendulum",
    "ppo/HalfCheetah-v5": "PPO on HalfCheetah",
}


def main() -> None:
    figure, cells = Figure(figsize=(10, 3), layout="constrained"), {cell.name: cell for cell in CELLS}
    for axes, (name, title) in zip(figure.subplots(1, len(SHOWN)), SHOWN.items(), strict=True):
        results = cells[name].results(HERE / "results")
        curves = [np.array(result["curve"]).T for result in results]
        steps = curves[0][0]
        low, middle, high = np.percentile([np.interp(steps, *curve) for curve in curves], [0, 50, 100], axis=0)
        axes.plot(steps, middle)
        axes.fill_between(steps, low, high, alpha=0.2, linewidth=0)
        axes.set(title=f"{title}\n{median(results, 'cpu_seconds'):.0f} CPU seconds", xlabel="steps", xlim=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("return in training")
    figure.savefig(HERE.parent / "docs" / "curve.png", dpi=90)


if __name__ == "__main__":
    main()
