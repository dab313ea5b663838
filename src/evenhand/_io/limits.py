"""Limits on the size of an input, and on how much of it is held in memory."""

MAX_COLUMNS = 20_000
MAX_GROUPS = 2_000
MAX_STRATA = 10_000
MAX_LEVELS = 100_000
MAX_CLASSES = 100
# The learners work in single precision, and variances take fourth powers.
MAX_MAGNITUDE = 1e30
MAX_COUNT = 10**12

PARTITION_ROWS = 500_000
# A table within both limits is read once and cached, as a single partition always is.
MAX_CACHED_PARTITIONS, MAX_CACHED_CELLS = 4, 40_000_000
# Up to this many rows, the cost of reading a further column is negligible.
SMALL_TABLE_ROWS = 50_000
# The header is searched for in this many rows, which also serve as a sample of the table.
HEADER_ROWS = 100
