"""Randomness that is added to a policy's actions, or takes their place."""
