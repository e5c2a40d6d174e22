from pathlib import Path

from paceline.reporting.tables import read_rows
from tests.cli.test_commands import paceline  # noqa: F401
from tests.experiments import hazards

QUICK = "--steps 16 --eval-every 8 --eval-episodes 1 --set engine=eager --set n_steps=8 --processes 0 --no-preset"


def test_sweep_prints_each_combination_and_fails_if_a_run_did(paceline):  # noqa: F811
    command = f"sweep a2c --env CartPole-v1 {hazards.ID} --seeds 2 --first-seed 5 --out out {QUICK}"
    code, output, errors = paceline(command)
    assert code == 0
    assert "[4/4]" in errors
    assert "a2c on CartPole-v1: 16 steps from default settings" in errors
    assert "run the sweep or tune command" in paceline("resume out")[2]
    assert "such as out/CartPole-v1/a2c/seed-5/model.zip" in paceline("evaluate out")[2]
    assert "over 2 seeds (too few for an interval)" in output
    assert [(row["env"], row["seed"]) for row in read_rows(Path("out/scores.csv"))] == [
        (env, seed) for env in ("CartPole-v1", hazards.ID) for seed in "56"
    ]
    code, _, errors = paceline(f"{command} --set gamma=0.9,0.99")
    assert code == 1
    assert "use --vary gamma=0.9,0.99" in errors
    code, output, errors = paceline(f"sweep a2c --env Dial-v0 --vary env_kwargs.x=0.2,2 --seeds 1 --out out {QUICK}")
    assert code == 1
    assert "x=0.2: IQM return -0.5" in output
    assert "x=2: every run failed" in output
    assert "off the dial" in errors
    assert "Traceback" not in errors
    errors = paceline(f"sweep td3 --env CartPole-v1 --seeds 2 --out out {QUICK}")[2]
    assert (errors.count("error: "), "seed-0 and 1 more: TD3 can't act" in errors) == (1, True)


def test_tune_ends_with_a_command_that_works(paceline):  # noqa: F811
    code, output, _ = paceline(
        f"tune a2c Dial-v0 --trials 1 --seeds 1 --confirm 1 --search gamma=0.5,0.6 --env-arg x=0.4 {QUICK}"
    )
    assert code == 0
    assert "On fresh seeds: -0.3." in output
    assert output.endswith("Next: paceline train --config runs/tune-a2c-Dial-v0/best.yml\n")
    assert paceline(output.split("Next: paceline ")[1])[0] == 0
