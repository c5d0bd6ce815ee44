"""The fitted parameters, the profiles that store them, and the interval around a prediction."""
