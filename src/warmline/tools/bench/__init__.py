"""Measurements of speed, behind `warmline bench`."""
