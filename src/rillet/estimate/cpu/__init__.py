"""The model of a CPU core, and its calibration on this machine."""
