"""Containers, strings, random bits and memory, in Python that is only ever translated. Integers wrap around here."""
