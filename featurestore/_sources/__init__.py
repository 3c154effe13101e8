"""Everything that `fst.write` can read, behind one protocol."""
