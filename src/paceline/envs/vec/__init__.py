"""SB3's VecEnv protocol: our batches shown through it, and anyone's VecEnv as one of our batches."""
