"""Batch work: a file of rows in, and an answer for each row out."""
