"""Comparisons: sweeps, their statistics and reports, and the textbook's figures."""
