"""This package is the web app. `app.py` lays out the tabs, and each tab is a module."""
