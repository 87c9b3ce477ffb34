"""Start and finish experiments, and announce their results, without a request."""
