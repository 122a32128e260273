"""Trying recipes site by site: `probe` says where each is safe, and `tune` where it also pays."""
