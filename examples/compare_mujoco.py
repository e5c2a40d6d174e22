"""Two algorithms on a MuJoCo task, over several seeds, with a report. It needs the `mujoco` and `report` extras.

Stop it at any time, by Ctrl-C or a kill, and start it again: it does what is left, and ends with the same results.
These commands do the same:

    paceline sweep ppo a2c --env InvertedPendulum-v5 --seeds 5 --steps 1e4 --set normalize=true --out runs/mujoco
    paceline report runs/mujoco
"""

import paceline
from paceline.reporting import comparison, write_report

ALGORITHMS = "ppo", "a2c"


def main(steps: int = 10_000, seeds: int = 5, episodes: int = 10, processes: int | None = None) -> None:
    results = paceline.sweep(
        ALGORITHMS,
        "InvertedPendulum-v5",
        seeds=seeds,
        steps=steps,
        settings={"normalize": True},
        eval_episodes=episodes,
        out="runs/mujoco",
        processes=processes,
        progress_bar=True,
    )
    if errors := [each.error for each in results if each.error]:
        raise SystemExit(f"A run failed: {errors[0]}")

    # The statistics take a list of scores for each env, and here there is one env.
    ppo, a2c = ([[each.score for each in results if each.label == name]] for name in ALGORITHMS)
    for name, estimate in {
        "PPO's interquartile mean": comparison.interquartile_mean(ppo),
        "A2C's interquartile mean": comparison.interquartile_mean(a2c),
        "The chance that PPO beats A2C": comparison.probability_of_improvement(ppo, a2c),
    }.items():
        print("{}: {:.2f} (95% interval {:.2f} to {:.2f})".format(name, *estimate))
    print("Wrote", write_report(["runs/mujoco"], "report.html"))


if __name__ == "__main__":
    main()
