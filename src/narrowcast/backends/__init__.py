"""One interface, and the backends behind it: `emulated` defines the numbers, and the others are tested against it."""
