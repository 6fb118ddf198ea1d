#!/bin/sh
# Runs its arguments. TF-Serving drops its requests when it is stopped, and does not say how many
# it has. So on a signal, this waits until the server has gone idle, and only then stops it.
"$@" &
server=$!

# The processor time that the server has used, in hundredths of a second.
used() {
  awk '{ print $14 + $15 }' "/proc/$server/stat" 2>/dev/null || echo 0
}

drain() {
  trap '' TERM INT
  # A load balancer takes a moment to stop sending requests.
  sleep "${DRAIN_DELAY_SECONDS:-5}"
  while before=$(used); sleep 2; [ $(($(used) - before)) -gt 50 ]; do :; done
  kill "$server" 2>/dev/null
  wait "$server"
  exit 0
}

trap drain TERM INT
wait "$server"
