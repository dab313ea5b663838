"""The search for segments in which a gap differs from that of the other rows.

This module imports nothing, so that its constant is available without loading `scipy.sparse`.
"""

# The minimum number of people of each group, both inside a segment and outside it.
MIN_SEGMENT_GROUP_SIZE = 10
