"""Learning from demonstrations and logs: cloning them, keeping near the clone, and learning from them alone."""
