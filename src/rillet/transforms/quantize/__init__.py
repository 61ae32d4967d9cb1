"""From a float graph to one with `Quantize` and `Dequantize` around its layers, calibrated on samples."""
