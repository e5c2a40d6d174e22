"""Worker processes, a batched simulator with a wrapper of its own, and checks for NaN."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecCheckNan, VecEnvWrapper, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv


class Slope(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)
    steepness = 1.0

    def reset(self, *, seed=None, options=None):
        self.height = (options or {}).get("height", 0.0)
        return np.array([self.height], np.float32), {"from": self.height}

    def step(self, action):
        self.height += self.steepness
        return np.array([self.height], np.float32), 1.0, self.height >= 4, False, {}

    def set_steepness(self, steepness):
        self.steepness = steepness


class Clocks(VecEnv):
    """Three clocks in one array. Each episode has two ticks."""

    render_mode = None

    def __init__(self):
        space = gym.spaces.Dict(time=gym.spaces.Box(0, 2, (1,)), junk=gym.spaces.Box(0, 1, (9,)))
        super().__init__(3, space, gym.spaces.Discrete(2))

    def reset(self):
        self.time = np.zeros((3, 1), np.float32)
        return {"time": self.time, "junk": np.zeros((3, 9), np.float32)}

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        self.time = (self.time + 1) % 2
        observation = {"time": self.time, "junk": np.zeros((3, 9), np.float32)}
        return observation, np.ones(3), self.time[:, 0] == 0, [{} for _ in range(3)]

    def get_attr(self, attr_name, indices=None):
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * 3

    close = set_attr = env_method = lambda *args, **kwargs: None


class OnlyTime(VecEnvWrapper):
    def __init__(self, venv):
        super().__init__(venv, observation_space=venv.observation_space["time"])

    def reset(self):
        return self.venv.reset()["time"]

    def step_wait(self):
        observation, *rest = self.venv.step_wait()
        return observation["time"], *rest


if __name__ == "__main__":
    gym.register("Slope-v0", Slope)
    env = make_vec_env("Slope-v0", n_envs=2, seed=0, vec_env_cls=SubprocVecEnv)
    env.env_method("set_steepness", 2.0, indices=1)
    model = A2C("MlpPolicy", env, n_steps=4).learn(8)
    assert sorted(episode["l"] for episode in model.ep_info_buffer) == [2, 2, 4]
    assert env.get_attr("steepness") == [1, 2] and not env.has_attr("colour")
    env.set_options([{"height": -1.0}, {}])
    assert env.reset().tolist() == [[-1], [0]] and list(env.reset_infos) == [{"from": -1}, {"from": 0}]
    env.close()
    del gym.registry["Slope-v0"]

    model = A2C("MlpPolicy", VecMonitor(OnlyTime(Clocks())), n_steps=4).learn(12)
    assert [episode["r"] for episode in model.ep_info_buffer] == [2] * 6

    env = VecCheckNan(DummyVecEnv([Slope]), raise_exception=True)
    env.reset()
    env.env_method("set_steepness", np.nan)
    try:
        env.step([0])
        raise AssertionError
    except ValueError as error:
        assert "found nan in observations" in str(error)
