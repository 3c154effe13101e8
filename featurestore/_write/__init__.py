"""The one path by which rows become stored bytes. `docs/guarantees.md` states the protocol."""
