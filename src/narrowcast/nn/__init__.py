"""Layers that run under a recipe, the state that they keep, and `convert`."""
