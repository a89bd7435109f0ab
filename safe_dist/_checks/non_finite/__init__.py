"""Find where a NaN or Inf first entered a reduction."""
