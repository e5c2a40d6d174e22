"""What `explain` adds for an agent with SB3's overrides: what runs in Python, and how to put it on a tape."""

from collections.abc import Iterator

from paceline.common.overrides import IN_DECIDING
from paceline.common.subclassing.feeds import sb3_feed
from paceline.training import Agent

_ADVICE = {
    "train": "What it leaves to super().train() runs on a tape. To put a changed loss there too, override the loss's "
    "own method, such as value_loss, loss or critic_loss, or call add_loss",
    "collect_rollouts": "What it leaves to super().collect_rollouts() runs on the sampler. To change the steps there, "
    "use a callback, or set model.sampler.processor",
    "_on_step": "It is called after each step of the sampler. Override before_rollout or after_rollout to spare that",
}


def notes_on(agent: Agent) -> Iterator[str]:
    (feed := sb3_feed(agent)).review()
    name, policy = type(agent).__name__, agent.policy
    for method in sorted(feed.overridden & _ADVICE.keys()):
        yield f"{name}.{method} runs in Python. {_ADVICE[method]}."
    if feed.step_by_step:
        yield (
            f"Each step is collected in Python, with the policy on a tape, because {name} has its own "
            f"{feed.step_by_step}. A paceline.StepProcessor in model.sampler.processor, or a Policy in "
            "model.sampler.policy, changes steps or actions without that."
        )
    if getattr(feed, "draws_in_python", False):
        yield "Batches come from the replay buffer's sample, in Python. prioritized_replay and n_steps need none."
    if own := sorted(getattr(policy, "overridden", frozenset()) & IN_DECIDING):
        yield (
            f"{type(policy).__name__}'s {', '.join(own)} can go on the tapes above. Where one of those runs eagerly, "
            "move what it names into paceline.engine.uncaptured."
        )
