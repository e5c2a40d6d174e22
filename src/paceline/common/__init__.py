"""The import paths of Stable-Baselines3, as thin adapters over the rest of Paceline."""
