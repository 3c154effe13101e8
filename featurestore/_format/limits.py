"""Limits that keep a damaged or absurd store from causing a large allocation.

The writer enforces the same limits, so it never makes a store that the reader would refuse.
"""

MAX_ROOT_BYTES = 32 << 20
MAX_ATTRS_BYTES = 8 << 20
# Python copies and pickles by recursion, at two or three of its 1,000 frames a level.
MAX_ATTRS_DEPTH = 200
MAX_COLUMNS = 4096
MAX_NAME_BYTES = 200
MAX_ROW_DIMENSIONS = 30
MAX_ROWS = 1 << 48
# A chunk holds at least one row, so this limits rows too.
MAX_CHUNK_BYTES = 1 << 30
MAX_SHARD_CHUNKS = 4096
MAX_SHARD_AUTHORS = 1 << 22
# Deleted rows take a bit for each row that a store has ever had.
MAX_IDS_WITH_DELETIONS = 1 << 33
