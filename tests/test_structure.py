"""The shape of the package: no import circles, and a core that works without SB3's interface."""

import graphlib
import pkgutil
import subprocess
import sys

import gymnasium as gym
import pytest

from paceline import PPO, common
from paceline.common.monitor import Monitor
from paceline.common.vec_env import DummyVecEnv
from paceline.training import OffPolicyAgent

grimp = pytest.importorskip("grimp")


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("paceline", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # a circle raises, and names its modules
    assert order.index("paceline.training.session") < order.index("paceline.training.agent")


def test_a_plain_agent_trains_saves_and_loads_without_sb3s_classes():
    script = """
import io, sys, paceline
agent = paceline.DQN("MlpPolicy", "CartPole-v1", learning_starts=8, buffer_size=64, engine="eager")
agent.learn(16).save(f := io.BytesIO())
paceline.DQN.load(f, "CartPole-v1")
print(*sorted(name.removeprefix("paceline.common.") for name in sys.modules if name.startswith("paceline.common.")))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == [
        *("adapters", "adapters.arguments", "overrides", "patching", "paths"),
        *("subclassing", "subclassing.hooks", "unsupported"),
    ]


def test_a_vec_env_that_is_asked_for_late_knows_the_episodes_so_far():
    agent = PPO("MlpPolicy", gym.make("CartPole-v1", max_episode_steps=5), n_steps=12, batch_size=12, engine="eager")
    env = agent.learn(12).get_env()
    assert (type(env), type(env.envs[0]), agent.get_env()) == (DummyVecEnv, Monitor, env)
    agent.learn(12, reset_num_timesteps=False)
    assert (env.envs[0].get_episode_lengths(), env.envs[0].total_steps) == ([5, 5, 5, 5], 24)


@pytest.mark.parametrize("name", common.MEMBERS)
def test_every_member_that_is_written_for_a_core_class_reaches_it(name):
    source, listed = common.MEMBERS[name]
    classes = [cls for cls in pkgutil.resolve_name(source).__mro__ if cls.__module__.startswith("paceline.common")]
    written = {key for cls in classes for key, x in vars(cls).items() if hasattr(x, "__get__") and key[:2] != "__"}
    assert (
        written - {*PPO.Settings.kinds(), *OffPolicyAgent.Settings.kinds()}
        <= {key for key in listed if key[:2] != "__"}
        <= written
    )
