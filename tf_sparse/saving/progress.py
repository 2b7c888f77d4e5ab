"""A progress bar for the pieces of a checkpoint."""

import keras

# Fewer pieces than this take seconds, and get no bar.
_FEWEST_PIECES = 32


def progress_bar(pieces: int, title: str, verbose: bool) -> keras.utils.Progbar:
    shown = verbose and pieces >= _FEWEST_PIECES
    return keras.utils.Progbar(pieces, verbose=int(shown), unit_name=title)
