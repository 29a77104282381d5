"""A model as a list of coarse ops, with no backend in mind."""
