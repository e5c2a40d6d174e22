"""Architectures, feature extractors for images and Dicts, a policy subclass, and export by tracing."""

import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.envs import FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from stable_baselines3.ppo import CnnPolicy
from torch import nn

quick = dict(n_steps=8, batch_size=8, n_epochs=1, seed=0)


class Blurry(BaseFeaturesExtractor):
    def __init__(self, observation_space, features_dim=4):
        super().__init__(observation_space, features_dim)
        self.cnn = nn.Sequential(nn.Conv2d(observation_space.shape[0], 2, 4, 4), nn.Flatten())
        with torch.no_grad():
            width = self.cnn(torch.as_tensor(observation_space.sample()[None]).float()).shape[1]
        self.linear = nn.Linear(width, features_dim)

    def forward(self, observations):
        return self.linear(self.cnn(observations))


class ByKey(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=1)
        self.parts = nn.ModuleDict(
            {
                key: Blurry(space) if is_image_space(space) else nn.Linear(get_flattened_obs_dim(space), 4)
                for key, space in observation_space.spaces.items()
            }
        )
        self._features_dim = 4 * len(self.parts)

    def forward(self, observations):
        return torch.cat([part(observations[key]) for key, part in self.parts.items()], dim=1)


class Towers(nn.Module):
    latent_dim_pi, latent_dim_vf = 3, 5

    def __init__(self, features):
        super().__init__()
        self.actor, self.critic = nn.Sequential(*create_mlp(features, 3, [6])), nn.Linear(features, 5)

    def forward(self, features):
        return self.forward_actor(features), self.forward_critic(features)

    def forward_actor(self, features):
        return self.actor(features)

    def forward_critic(self, features):
        return self.critic(features)


class TowerPolicy(ActorCriticPolicy):
    def __init__(self, observation_space, action_space, lr_schedule, *args, **kwargs):
        super().__init__(observation_space, action_space, lr_schedule, *args, **kwargs | {"ortho_init": False})

    def _build_mlp_extractor(self):
        self.mlp_extractor = Towers(self.features_dim)


class Deterministic(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, observation):
        return self.network(observation, deterministic=True)


options = dict(features_extractor_class=Blurry, features_extractor_kwargs=dict(features_dim=7), net_arch=[])
model = PPO(CnnPolicy, FakeImageEnv(3, 12, 12, 3), policy_kwargs=options, **quick).learn(8)
assert model.policy.action_net.in_features == 7

options = dict(features_extractor_class=ByKey, activation_fn=nn.ReLU, net_arch=dict(pi=[6], vf=[5, 5]))
model = PPO("MultiInputPolicy", SimpleMultiObsEnv(random_start=False), policy_kwargs=options, **quick).learn(8)
assert [layer.in_features for layer in model.policy.mlp_extractor.value_net[::2]] == [8, 5]

PPO(TowerPolicy, "CartPole-v1", **quick).learn(8).save("towers")
model = PPO.load("towers")
observations = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
tensor, _ = model.policy.obs_to_tensor(observations)
actions, values, log_probs = torch.jit.trace(Deterministic(model.policy.eval()), tensor)(tensor)
assert np.array_equal(actions, model.predict(observations, deterministic=True)[0])
assert torch.allclose(values, model.policy.predict_values(tensor))
assert torch.allclose(log_probs, model.policy.evaluate_actions(tensor, actions)[1])
assert torch.allclose(log_probs.exp(), model.policy.get_distribution(tensor).distribution.probs.max(dim=1).values)

model = SAC("MlpPolicy", "Pendulum-v1", buffer_size=10, policy_kwargs=dict(net_arch=dict(pi=[4], qf=[6, 6])))
unit = Deterministic(model.policy.actor)(tensor[:, :3]).detach().numpy()
assert np.allclose(
    model.policy.unscale_action(unit), model.predict(observations[:, :3], deterministic=True)[0], 0, 1e-5
)
