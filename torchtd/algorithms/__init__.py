"""What a learner does, written once for all engines. `catalog` is the place to start reading."""
