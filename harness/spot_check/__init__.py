"""`harness replay --sample`: train some intervals of a run again, with this harness's own code."""
