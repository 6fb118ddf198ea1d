"""Loads exports without TensorFlow's graph optimizer, in every process that the tests start.

The optimizer is most of the time that a load takes, and most tests load graphs that
another test has loaded with it. Those others run inside `commands.as_served()`.
"""

import os
import sys
from importlib.machinery import PathFinder

OPTIMIZE = "TFEXPORT_TEST_OPTIMIZE"


def quicken(session):
    load = session.Model.__init__
    options = {
        "optimizer_options": {"do_function_inlining": True},
        "rewrite_options": {"disable_meta_optimizer": True},
    }

    def init(self, folder, config=None):
        if not os.environ.get(OPTIMIZE):
            config = session.tf.compat.v1.ConfigProto(graph_options=options)
        load(self, folder, config)

    session.Model.__init__ = init


class Finder:
    """Waits for the module, so that a process that needs no TensorFlow imports none."""

    @staticmethod
    def find_spec(name, path, _=None):
        if name != "tfexport.runtime.session":
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run(module), quicken(module))
        return spec


sys.meta_path.insert(0, Finder)
