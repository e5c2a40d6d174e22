"""The policy of each family of algorithms."""
