"""Tables of a fixed size, whose ids run from 0 and each keep one row for good."""
