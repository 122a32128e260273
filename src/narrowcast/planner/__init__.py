"""Sizing a run before it exists: time, memory, traffic and cost. Nothing here imports torch."""
