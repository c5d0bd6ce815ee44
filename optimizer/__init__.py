"""What to choose: instances, their numbers, and the placement of experts."""
