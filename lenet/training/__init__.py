"""What surrounds the loop in train.py."""
