"""`narrowcast ablate`: one axis varied, everything else matched."""
