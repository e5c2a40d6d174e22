"""Starts from a controller that you already have: improves on it with an env, and from its logs alone.

python examples/demonstrations.py
"""

import numpy as np

import paceline

ENV = "Pendulum-v1"


def controller(observations: np.ndarray) -> np.ndarray:
    """Pumps energy in, gently, and holds the pendulum once it is near the top."""
    cos, sin, speed = observations.T
    lacking = 15 * (1 - cos) - speed**2 / 2
    torque = np.where(cos > 0.9, -10 * sin - 2 * speed, np.clip(0.2 * speed * lacking, -0.7, 0.7))
    return np.float32(np.clip(torque, -2, 2)[:, None])


def with_noise(observations: np.ndarray) -> np.ndarray:
    """Logs teach only what they have tried."""
    return np.clip(controller(observations) + np.random.normal(0, 0.7, (len(observations), 1)), -2, 2)


def main(steps: int = 60_000, episodes: int = 100) -> None:
    def show(name: str, policy: object) -> None:
        print(f"{name}: {paceline.evaluate(policy, ENV, episodes, seed=1)}")

    show("Controller", controller)
    effort = {"epochs": min(steps // 200, 50), "critic_updates": steps // 30}
    paceline.Sampler(ENV, controller, shown := [], seed=0).collect(episodes=episodes)
    agent = paceline.PPO("MlpPolicy", ENV, n_envs=4, n_steps=256, gamma=0.97, normalize=True, seed=0)
    show("Clone", agent.pretrain(shown, **effort))
    show("Fine-tuned", agent.learn(steps))

    paceline.Sampler(ENV, with_noise, logs := [], seed=0).collect(episodes=episodes)
    spaces = {"observation_space": agent.observation_space, "action_space": agent.action_space}
    small = {"policy_kwargs": {"net_arch": [64, 64]}, "gamma": 0.97}
    offline = paceline.TD3("MlpPolicy", **spaces, **small, normalize=True, seed=0)
    show("From the logs alone", offline.pretrain(logs, **effort).learn(steps // 5))


if __name__ == "__main__":
    main()
