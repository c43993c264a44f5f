"""Stage 3: parameters that are unsharded only while they are needed."""
