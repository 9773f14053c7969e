"""What is learned about a model before it runs: previews, calibration, random weights."""
