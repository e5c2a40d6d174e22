"""Ordinary Gymnasium envs, stepped by machine code that `paceline.translator` makes from their own source."""
