"""Launch checks, the model check, rank-zero work and joint decisions."""
