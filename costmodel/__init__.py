"""What a candidate costs, in seconds and bytes."""
