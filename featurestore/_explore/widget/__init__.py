"""`store.explore()`: the widget."""
