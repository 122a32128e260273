"""AdamW with narrow moments, and with BF16 weights that need no master copy."""
