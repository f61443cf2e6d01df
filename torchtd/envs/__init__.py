"""Environments: finite MDPs as arrays, and the bridge to any other Gymnasium env."""
