"""Tables: a `Reader` for text, Arrow and DataFrames, and the one source that they feed."""
