"""Population Based Training (PBT; Jaderberg et al. 2017).

Each trial trains one member of the population for one interval. Between intervals, a member may
*exploit*, by becoming a clone of a better member (its donor), and then *explore*, by mutating the
donor's parameters.
"""
