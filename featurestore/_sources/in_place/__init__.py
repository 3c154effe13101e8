"""Files as a Store, with nothing copied. The importers find the arrays for the one reader."""
