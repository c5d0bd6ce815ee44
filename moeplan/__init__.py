"""Plans how to serve large Mixture-of-Experts models."""
