"""Running an optimizer that is not known to be element-wise, on whole parameters."""
