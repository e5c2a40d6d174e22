"""Internal. Files of Stable-Baselines 2 and 3 and of RL Zoo in; plain settings, spaces and arrays out."""
