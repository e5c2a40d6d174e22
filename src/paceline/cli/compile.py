def compile_kernels() -> None:
    """Fill the cache of compiled code ahead of the first run, as in a Dockerfile."""
    from paceline.engine.jit import fill_cache

    print(f"The compiled code is in {fill_cache()}")
