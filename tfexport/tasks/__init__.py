"""One module a task: its signatures, their warm-up requests, its reference and its checks."""
