"""The search for a decision rule that satisfies fairness limits on new data.

Each family of rules has few parameters and is tuned on smoothed rates, which limits overfitting.
A rule must then pass on its actual decisions, by the intervals that an audit would report. No row
is therefore held out, and the margin is one confidence bound.
"""
