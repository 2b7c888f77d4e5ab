"""Files of ids and rows that other programs read and write, handled a piece at a time."""
