"""This process holds the ports of `serve`, and runs the models or has TF-Serving run them."""
