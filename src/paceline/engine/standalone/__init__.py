"""A recorded function as source code that needs neither PyTorch nor the engine: plain C, or Python with NumPy."""
