"""The learner: settings, the policy, its optimisers and the tapes, and where they run."""
