"""From an algorithm's and an env's name to a folder of results."""
