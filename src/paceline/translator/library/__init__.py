"""Python's and NumPy's functions, in plain Python that is translated in their place."""
