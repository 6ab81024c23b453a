"""Packing: running several trials on one GPU, as many as raise its throughput."""

MAX_TRIALS_PER_GPU = 8
