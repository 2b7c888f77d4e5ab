"""A server that knows only TensorFlow: `plain_server.py EXPORT`.

It reads a line of JSON at a time, and answers with one. `{"update": path}` applies a change file,
`{"status": null}` asks which it has reached, and `{"predict": {feature: values}}` runs the model.
"""

import json
import sys

import numpy as np
import tensorflow as tf


def main() -> None:
    with tf.device("CPU:0"):  # on a GPU, `update` cannot change a dynamic table
        model = tf.saved_model.load(sys.argv[1])
    predict, update = model.signatures["predict"], model.signatures["update"]
    specs = predict.structured_input_signature[1]
    for request in map(json.loads, sys.stdin):
        if "update" in request:
            answer = update(**np.load(request["update"]))
        elif "status" in request:
            answer = model.status()
        else:
            features = request["predict"].items()
            answer = predict(
                **{name: tf.constant(values, specs[name].dtype) for name, values in features}
            )
        lists = {name: values.numpy().tolist() for name, values in answer.items()}
        print(json.dumps(lists), flush=True)


if __name__ == "__main__":
    main()
