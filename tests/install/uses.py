"""A tiny real use of each feature that needs an extra. check.py runs this inside the environments that it makes.

Given the names of extras, it uses their features. Given `--missing EXTRA`, it expects each of them to ask for that
extra, and prints the command that they offer.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import paceline
from paceline.common import atari_wrappers, monitor, results_plotter
from paceline.errors import MissingExtraError
from paceline.reporting import RecordEpisodes, write_report

DASK_NODE = Path(__file__).parents[1] / "experiments" / "dask_node.py"
STUDY = {"steps": 80, "settings": {"engine": "eager"}, "out": "study"}


def trained(env="CartPole-v1", policy="MlpPolicy", out=None, steps=20, **settings):
    agent = paceline.A2C(policy, env, seed=0, engine="eager", **settings).learn(steps, out=out)
    assert agent.n_updates > 0
    return agent


def play_pong():
    assert trained(paceline.make_atari("ALE/Pong-v5"), "CnnPolicy").observation_space.shape == (4, 84, 84)


def shrink_frames():
    screen = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: screen.high, screen)
    assert (atari_wrappers.WarpFrame(env).reset()[0] == np.full((84, 84, 1), 255)).all()


def land_on_the_moon():
    assert trained("LunarLander-v3").action_space.n == 4


def hop():
    assert trained("Hopper-v5").action_space.shape == (3,)


def export():
    agent = trained("Pendulum-v1")
    agent.policy.export("policy.onnx")
    from onnx.reference import ReferenceEvaluator

    model, observations = ReferenceEvaluator("policy.onnx"), np.eye(3, dtype=np.float32)
    actions = model.run(None, {model.input_names[0]: observations})[0]
    np.testing.assert_allclose(actions, agent.predict(observations, deterministic=True)[0], atol=1e-5)


def write_a_report():
    trained(out="run", steps=200)
    write_report(["run"], "report.html")
    assert "<svg" in Path("report.html").read_text(encoding="utf-8")


def plot_a_monitor():
    trained(monitor.Monitor(gym.make("CartPole-v1"), "log"), steps=200)
    assert len(monitor.load_results(".")) > 0
    results_plotter.plot_results(["."], None, results_plotter.X_TIMESTEPS, "CartPole")


def log_to_tensorboard():
    trained(tensorboard_log="board", steps=505)
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert EventAccumulator(str(next(Path("board").iterdir()))).Reload().Scalars("rollout/ep_rew_mean")


def log_to(format):
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_TRACKING_URI="sqlite:///mlflow.db")
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    paceline.A2C("MlpPolicy", "CartPole-v1").learn(10, paceline.RunFolder(f"to-{format}", log_formats=format))
    assert format in Path(f"to-{format}/trackers.json").read_text()


def log_to_mlflow():
    log_to("mlflow")


def log_to_wandb():
    log_to("wandb")


def tune():
    space = {"learning_rate": "log(1e-4, 1e-2)"}
    tuned = paceline.tune("a2c", "CartPole-v1", space=space, trials=2, seeds=1, confirm=1, processes=0, **STUDY)
    assert 1e-4 <= tuned.settings["learning_rate"] <= 1e-2


def record_a_video():
    env = RecordEpisodes(gym.make("CartPole-v1", render_mode="rgb_array"), "recordings", every=1)
    trained(env)
    env.close()
    import av

    with av.open(str(min(Path("recordings").glob("*.mp4")))) as video:
        assert len([*video.decode(video=0)]) > 5


def sweep_on_a_cluster():
    with contextlib.ExitStack() as stack:

        def start_node(*scheduler):
            node = subprocess.Popen([sys.executable, DASK_NODE, *scheduler], stdout=subprocess.PIPE, text=True)
            stack.enter_context(node)
            stack.callback(node.kill)
            return node.stdout.readline().strip()

        if not importlib.util.find_spec("distributed"):
            paceline.sweep("a2c", "CartPole-v1", seeds=1, scheduler="tcp://127.0.0.1:0", **STUDY)  # can't connect
        scheduler = start_node()
        start_node(scheduler)
        (result,) = paceline.sweep("a2c", "CartPole-v1", seeds=1, scheduler=scheduler, **STUDY)
    assert result.score > 5


def look_for_a_dataset():
    os.environ["MINARI_DATASETS_PATH"] = os.getcwd()
    try:
        paceline.PPO("MlpPolicy", "CartPole-v1").pretrain("pole/rule-v0")
    except FileNotFoundError as error:
        complaint = str(error)
    assert "minari download pole/rule-v0" in complaint


def play_games():
    for game in ("classic/connect_four-v3", "mpe/simple_spread-v4"):
        assert paceline.A2C("MlpPolicy", game).learn(30).n_updates


FEATURES = {
    "atari": [play_pong, shrink_frames],
    "box2d": [land_on_the_moon],
    "dask": [sweep_on_a_cluster],
    "minari": [look_for_a_dataset],
    "mlflow": [log_to_mlflow],
    "mujoco": [hop],
    "onnx": [export],
    "pettingzoo": [play_games],
    "report": [write_a_report, plot_a_monitor],
    "tensorboard": [log_to_tensorboard],
    "tune": [tune],
    "video": [record_a_video],
    "wandb": [log_to_wandb],
}


def use(feature):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        feature()


def cure_offered_by(feature, extra):
    try:
        use(feature)
    except MissingExtraError as error:
        complaint, _, command = str(error).partition(" Run: ")
    else:
        sys.exit(f"{feature.__name__} works without the extra.")
    assert f"[{extra}]" in complaint, complaint
    return command


if __name__ == "__main__":
    os.environ |= {"SDL_VIDEODRIVER": "dummy", "MPLBACKEND": "agg"}
    match sys.argv[1:]:
        case ["--missing", extra]:
            (cure,) = {cure_offered_by(feature, extra) for feature in FEATURES[extra]}
            print(cure)
        case extras:
            for extra in extras:
                for feature in FEATURES[extra]:
                    use(feature)
