"""`doctor --full`: all that a new device should be asked, most valuable first."""
