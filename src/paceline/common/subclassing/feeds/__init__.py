"""An agent's feed once SB3's methods have a part in it."""

from typing import Any

from paceline.common.subclassing.feeds.base import Sb3Feed
from paceline.common.subclassing.feeds.replay import Sb3ReplayFeed
from paceline.common.subclassing.feeds.rollout import Sb3RolloutFeed
from paceline.training import Agent
from paceline.training.feeds.base import Feed
from paceline.training.feeds.replay import ReplayFeed
from paceline.training.feeds.rollout import RolloutFeed
from paceline.training.parts import parts_of

_FOR = {Feed: Sb3Feed, RolloutFeed: Sb3RolloutFeed, ReplayFeed: Sb3ReplayFeed}


def sb3_class_of(feed_class: Any) -> Any:
    return _FOR.get(feed_class, feed_class)


def sb3_feed(agent: Agent) -> Any:
    """The agent's feed, which is one of these from now on."""
    feed = parts_of(agent).feed
    if type(feed) in _FOR:
        feed.__class__ = _FOR[type(feed)]
    return feed
