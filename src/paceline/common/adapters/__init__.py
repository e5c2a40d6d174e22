"""Shows the core's agents, callbacks and stores as SB3 has them."""
