"""Learns a model's formats by rendering sample replies through its chat template."""
