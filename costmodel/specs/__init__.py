"""Descriptions of models, GPUs, engines and traffic, validated once at the edge."""
