"""`narrowcast bench`: candidates timed in turn, in one run, so that only their ratios need be trusted."""
