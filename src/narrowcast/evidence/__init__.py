"""Measurements that outlive a run: their records, the conditions that bind them, and the policy that they make."""
