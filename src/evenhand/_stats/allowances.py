"""Constants that shape an interval and are calibrated, since they have no derivation.

Each covers an error that influence values do not measure. A script in benchmarks/calibration varies
it and stores coverage and width. Read them as `allowances.NAME`, so that scripts can patch them.
"""

# Group means and proportions: benchmarks/calibration/groups.py

# Below this many rows, a group's variance is raised toward the pooled variance.
SMALL_GROUP_SIZE = 30
# The weight of Kish's variance of a proportion is exp(-count of the rarer outcome / this).
KISH_DECAY_COUNT = 3.0
# The discount of a small group's correlation, as a multiple of the pooled variance's weight.
CORRELATION_DOUBT = 2.0

# Cross-fitted gaps and conditional information: benchmarks/calibration/fitted.py

# The product of the two learners' errors, in standard errors of the raw gap over sqrt(n).
REMAINDER = 3.0
# The learners' bias when they train on a subsample, in standard errors of that subsample alone.
LEARNER_BIAS = 0.2
# Over n, the information in a pattern that is just too weak for the learner to detect.
UNDETECTED_INFORMATION = 0.4
# The kernel at a threshold of 0.5 has this bandwidth times n^(-1/4), for dispersed predictions.
BANDWIDTH = 0.5
# The bandwidth is proportional to the predictions' standard deviation, clipped to this range.
BANDWIDTH_SD_RANGE = (0.075, 0.25)
# The smallest weight of the boundary term in the estimate, and the n at which that weight is 1.
MIN_CORRECTION, FULL_CORRECTION_ROWS = 0.5, 100_000
# In prediction errors: a point mass's largest distance from the threshold, and its radius.
POINT_MASS_DISTANCE, POINT_MASS_RADIUS = 2.5, 1.5
# The proportion of a window's rows in excess of its neighbourhood: no point mass, and a sure one.
POINT_MASS_EXCESS = (0.15, 0.4)
# Rows that agree on every discrete feature count as a point mass from this many up.
POINT_MASS_MIN_ROWS = 8

# Sensitivity indices that resample inputs: benchmarks/calibration/indices.py

# A surrogate's squared error over the mean squared disagreement of two of its fold models. The
# rows that they share account for 2, and the rest is for bias.
INDEX_LEARNER_ERROR = 4.0
# Over n, the proportion of noise that a surrogate fits because its held-out rows share a pattern.
INDEX_SPURIOUS_FIT = 2.0
# Multiples of the variance that the fitted distributions add to sobol_ind and to sobol_total.
INDEX_MAIN_SHARE = 1.0
INDEX_TRANSFORM = 1.0
# The correlation between the errors of sobol_total's two parts, which share their rows.
INDEX_PARTS_CORRELATION = 0.5

# Attribution: benchmarks/calibration/attribution.py

# A Shapley value of information uses many subsets, and each can leave a weak pattern undetected.
UNSEEN_IN_SUBSETS = 5.0
