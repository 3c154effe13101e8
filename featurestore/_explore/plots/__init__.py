"""`store.plot`: matplotlib figures."""
