"""What a backward pass computes."""
