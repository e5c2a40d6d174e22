"""Policies for use outside Paceline."""
