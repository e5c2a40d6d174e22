"""Acting in envs, and storing the steps."""
