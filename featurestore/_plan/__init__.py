"""Which rows are read, and in what order. Pure functions of a view and a seed."""
