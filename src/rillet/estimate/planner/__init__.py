"""From a model's kernels to a timetable for a platform."""
