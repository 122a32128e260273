"""Corpora: from users' files to a token stream, and the order in which a run reads it."""
