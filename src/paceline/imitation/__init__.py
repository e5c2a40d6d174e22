"""Internal. Learning from demonstrations and logs: cloning, keeping near the clone, and learning offline."""
