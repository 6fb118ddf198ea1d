"""These read KerasHub presets, `.keras` files and live Keras objects."""
