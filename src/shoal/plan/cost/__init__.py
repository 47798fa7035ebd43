"""Hardware profiles, the calibration that measures them, and the cost model of an op."""
