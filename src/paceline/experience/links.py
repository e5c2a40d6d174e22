"""Where a slot's next observation is. A link of 0 or more is a place in the pool of final observations."""

IN_RING = -1
"""In the same env's slot of the next row."""
EMPTY = -2
"""The slot holds no transition."""
