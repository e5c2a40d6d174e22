"""One of the two ranks of test_data_parallel.py. It leaves what it found in a folder, and rank 1 then dies."""

import os
import signal
import sys
from pathlib import Path

import gymnasium as gym
import torch
import torch.distributed as dist

from paceline import A2C, PPO, Callback, Evaluator, evaluate, resume
from paceline.errors import PacelineError
from tests.probes import small, weights


class Watcher(Callback):
    __module__ = "paceline.tests"  # so that resuming doesn't miss it

    def __init__(self):
        self.seen, self.steps = [], []

    def on_training_start(self, agent):
        self.before = {name: each.clone() for name, each in agent.policy.state_dict().items()}

    def on_step(self, agent, step):
        self.seen.append(torch.tensor(step.observation))
        self.steps.append(step)


class Killer(Callback):
    def on_update_end(self, agent):
        if agent.team.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def one_update(cls, rank, **settings):
    agent = small(cls, "CartPole-v1", seed=rank, n_steps=16, **settings).learn(1, watcher := Watcher())
    return {"before": watcher.before, "steps": watcher.steps, "after": weights(agent)}


def complaint(function):
    try:
        function()
    except PacelineError as error:
        return str(error)


def main(folder, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    found = {"PPO": one_update(PPO, rank, n_epochs=2), "A2C": one_update(A2C, rank, engine="eager")}

    settings = {"normalize": True, "target_kl": 0.03, "learning_rate": 3e-3, "n_steps": 128, "batch_size": 64}
    agent, watcher = small(PPO, gym.make_vec("CartPole-v1", 2), **settings), Watcher()
    agent.learn(50_000, [watcher, Evaluator("CartPole-v1", 2000, 3, stop_at_return=150)], out=folder / "run")
    found["learned"] = weights(agent), agent.num_timesteps, agent._parts.clock.episodes, agent.stop_reason
    found["seen"], found["normalizer"] = torch.cat(watcher.seen), agent.policy.normalizer.state_dict()
    found["return"] = evaluate(agent, "CartPole-v1", 5, seed=0).mean_return
    dist.barrier()
    agent = resume(folder / "run", total_timesteps=agent.num_timesteps + 1)
    found["resumed"] = weights(agent), agent.num_timesteps, agent._parts.clock.episodes

    found["unequal"] = complaint(lambda: small(PPO, "CartPole-v1", n_epochs=1 + rank).learn(1))
    found["apart"] = weights(small(A2C, "CartPole-v1", seed=rank, distributed=False, engine="eager").learn(1))
    torch.save(found, folder / f"{rank}.pt")
    print(complaint(lambda: small(A2C, "CartPole-v1", engine="eager").learn(1000, Killer())))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
