"""moeplan's own documents: problems, plans, placements, hardware files and calibration profiles."""
