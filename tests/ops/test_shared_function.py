"""A function that two signatures share, in a SavedModel as a server and as Python load it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from tfexport.client.runtime.session import ModelSession
from tfexport.errors import ServerError
from tfexport.ops.batching.cancellation_guard import call_with_cancellation_guard
from tfexport.ops.batching.shared_function import SharedFunction


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tf.Module()
    root.table = tf.Variable([10, 20, 30])
    root.shared = shared = SharedFunction()

    def look_up(ids):
        return [tf.gather(root.table.read_value(), ids)]

    def signature(offset):
        @tf.function(input_signature=[tf.TensorSpec([None], tf.int32, "ids")], autograph=False)
        def serve(ids):
            (values,) = call_with_cancellation_guard(lambda ids: shared.call(look_up, ids), [ids])
            return {"values": values + offset}

        return serve

    path = tmp_path_factory.mktemp("shared")
    tf.saved_model.save(root, str(path), {"first": signature(1), "second": signature(2)})
    return path


def ask(session, signature, ids):
    return session.call(signature, {"ids": np.array(ids, np.int32)})["values"].tolist()


def test_callers_who_all_come_first_get_their_own_answers(folder):
    cases = [("first", [0], [11]), ("second", [2, 1], [32, 22]), ("first", [1] * 5, [21] * 5)] * 4
    for _ in range(10):
        session = ModelSession(folder)
        with ThreadPoolExecutor(len(cases)) as pool:
            replies = [pool.submit(ask, session, name, ids) for name, ids, _ in cases]
        assert [reply.result() for reply in replies] == [values for *_, values in cases]


def test_a_call_that_fails_does_not_harm_the_next(folder):
    session = ModelSession(folder)
    with pytest.raises(ServerError, match="is not in"):
        ask(session, "first", [7])
    assert ask(session, "second", [0]) == [12]


def test_the_function_outlives_its_first_caller_in_python(folder):
    loaded = tf.saved_model.load(folder)
    first_caller = tf.function(lambda: loaded.signatures["first"](tf.constant([0])))
    assert first_caller()["values"].numpy().tolist() == [11]
    del first_caller
    gc.collect()
    # This frees all the kernels that TensorFlow has cached.
    tf.random.set_seed(0)
    assert loaded.signatures["second"](tf.constant([1]))["values"].numpy().tolist() == [22]


def test_two_loaded_copies_keep_their_own_weights(folder):
    changed, unchanged = tf.saved_model.load(folder), tf.saved_model.load(folder)
    changed.table.assign([0, 0, 0])
    assert changed.signatures["first"](tf.constant([2]))["values"].numpy().tolist() == [1]
    del changed
    gc.collect()
    assert unchanged.signatures["first"](tf.constant([2]))["values"].numpy().tolist() == [31]


def test_a_loaded_model_and_its_saved_copy_both_answer(folder, tmp_path):
    loaded = tf.saved_model.load(folder)
    assert loaded.signatures["first"](tf.constant([0]))["values"].numpy().tolist() == [11]
    tf.saved_model.save(loaded, str(tmp_path), loaded.signatures)
    gc.collect()
    for model in (loaded, tf.saved_model.load(tmp_path)):
        assert model.signatures["first"](tf.constant([1]))["values"].numpy().tolist() == [21]
    assert ask(ModelSession(tmp_path), "second", [1]) == [22]
