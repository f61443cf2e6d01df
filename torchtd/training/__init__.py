"""From settings to a finished run. `train` is the place to start reading."""
