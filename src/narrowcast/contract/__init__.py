"""From a request to a frozen, hashed contract, before any module exists."""
