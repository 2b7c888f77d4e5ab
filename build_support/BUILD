exports_files(["find_tensorflow.py"])
