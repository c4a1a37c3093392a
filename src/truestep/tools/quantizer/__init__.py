"""`truestep quantize`: calibrated 4-bit weights, written as a GGUF file."""
