"""Loading of models and calibration data."""
