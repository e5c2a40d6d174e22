"""BC, DAgger or GAIL from `imitation`, on CartPole, with a scripted expert."""

import sys

import numpy as np
import torch
from imitation.algorithms import bc, dagger
from imitation.algorithms.adversarial.gail import GAIL
from imitation.data import rollout
from imitation.data.wrappers import RolloutInfoWrapper
from imitation.policies.base import NonTrainablePolicy
from imitation.rewards.reward_nets import BasicRewardNet
from imitation.util.networks import RunningNorm
from imitation.util.util import make_vec_env
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy


class Expert(NonTrainablePolicy):
    def _choose_action(self, obs: np.ndarray) -> np.ndarray:
        return np.array(int(obs @ [0.1, 0.5, 5, 1] > 0))


torch.manual_seed(0)
rng = np.random.default_rng(0)
env = make_vec_env("seals:seals/CartPole-v0", rng=rng, n_envs=8, post_wrappers=[lambda x, _: RolloutInfoWrapper(x)])
spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
expert = Expert(**spaces)
episodes = rollout.rollout(expert, env, rollout.make_min_episodes(16), rng=rng)

if sys.argv[1] == "bc":
    cloning = bc.BC(**spaces, demonstrations=rollout.flatten_trajectories(episodes), rng=rng)
    cloning.train(n_epochs=4, progress_bar=False)
    cloning.policy.save("policy.zip")
    policy = ActorCriticPolicy.load("policy.zip")
elif sys.argv[1] == "dagger":
    trainer = dagger.SimpleDAggerTrainer(
        venv=env, scratch_dir="rounds", expert_policy=expert, bc_trainer=bc.BC(**spaces, rng=rng), rng=rng
    )
    trainer.train(8000, bc_train_kwargs={"progress_bar": False})
    policy = trainer.policy
else:
    policy = PPO("MlpPolicy", env, n_steps=256, learning_rate=4e-4, gamma=0.95, n_epochs=5, seed=0)
    GAIL(
        demonstrations=episodes,
        demo_batch_size=1024,
        gen_replay_buffer_capacity=512,
        n_disc_updates_per_round=8,
        venv=env,
        gen_algo=policy,
        reward_net=BasicRewardNet(**spaces, normalize_input_layer=RunningNorm),
    ).train(100_000)

print(f"result: return {evaluate_policy(policy, env, 8)[0]:.0f}")
