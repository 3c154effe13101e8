"""Files as a Store, with nothing copied: the importers find the arrays, and the reader reads them."""
