"""How experience becomes updates: from a rollout or from a replay."""
