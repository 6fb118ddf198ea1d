"""This package reads KerasHub presets, `.keras` files and live Keras objects."""
