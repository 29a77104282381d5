"""Measurements of speed and accuracy, behind `warmline bench` and `warmline quality`."""
