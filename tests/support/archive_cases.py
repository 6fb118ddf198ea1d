"""The two exports that fail on Keras 3.7 without the wrapper. Also a script, to run there.

Usage: python archive_cases.py VOCABULARY_JSON FOLDER. Prints each case's ids or error as JSON.
"""

import json
import sys
from pathlib import Path

import keras
import keras_hub
import tensorflow as tf

import tfexport

TEXTS = ["The quick brown fox.", "it's  here\n\n<|endoftext|>", ""]


def with_archive(layer, folder):
    archive = keras.export.ExportArchive()
    archive.track(layer)
    archive.add_endpoint("serve", lambda x: layer(x)[0], [tf.TensorSpec([None], tf.string)])
    archive.write_out(folder)


class Holder(keras.Model):
    def __init__(self, preprocessor):
        # Keras takes the input type of a subclass from this.
        super().__init__(dtype="string")
        self.preprocessor = preprocessor

    def call(self, text):
        return self.preprocessor(text)[0]


def with_model(layer, folder):
    model = Holder(layer)
    model(tf.constant(TEXTS))
    model.export(folder)


def served_ids(save, layer, folder):
    save(layer, str(folder))
    return tf.saved_model.load(folder).serve(tf.constant(TEXTS))["token_ids"].numpy().tolist()


def main(vocabulary_file, home):
    tokenizer = keras_hub.models.GPT2Tokenizer(*json.loads(Path(vocabulary_file).read_text()))
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=24)
    results = {
        "versions": [keras_hub.__version__, keras.__version__, tf.__version__],
        "python": preprocessor(TEXTS)[0]["token_ids"].numpy().tolist(),
    }
    for cache in ("bare", "strip", "track"):
        layer = preprocessor if cache == "bare" else tfexport.exportable(preprocessor, cache=cache)
        for save in (with_archive, with_model):
            name = f"{save.__name__} {cache}"
            try:
                results[name] = served_ids(save, layer, Path(home) / name)
            except Exception as error:
                results[name] = str(error)
    print("\n" + json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
