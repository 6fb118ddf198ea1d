#!/bin/sh
# Runs TF-Serving's command line, and on a signal lets the requests in flight finish.
#
# TF-Serving drops its requests when it is stopped, and does not say how many it has. But it unloads
# a model only once no request holds it. So this unloads every model, and then stops the server.
config=$(mktemp -p /dev/shm) || exit 1
trap 'rm -f "$config" "$config.new"' EXIT
for word; do
  shift
  case $word in
    --model_config_file=*) cat "${word#*=}" >"$config" && word=--model_config_file=$config ;;
    --rest_api_port=*) port=${word#*=} ;;
  esac
  set -- "$@" "$word"
done
"$@" --model_config_file_poll_wait_seconds=1 &
server=$!

is_running() {
  grep -qs '^State:.[^Z]' "/proc/$server/status"
}

# This watches for a second, since one look can miss threads that are handing work to each other.
is_working() {
  is_seen=false
  for _ in 1 2 3 4 5; do
    sleep 0.2
    grep -qs '^State:.R' /proc/"$server"/task/*/status && is_seen=true
  done
  $is_seen
}

# The image has no curl.
get() {
  timeout 10 bash -c 'exec 3<>"/dev/tcp/127.0.0.1/$0" && printf "GET %s HTTP/1.0\r\n\r\n" "$1" >&3 && cat <&3' \
    "$port" "$1" 2>/dev/null
}

answered() {
  get /monitoring/prometheus/metrics | grep '^:tensorflow:serving:request_count'
}

# No answer counts as loaded, since a server whose threads are all taken gives none.
has_unloaded() {
  for name in gpt2_base_en; do
    status=$(get "/v1/models/$name")
    case $status in
      *AVAILABLE* | *LOADING*) return 1 ;;
      HTTP*) ;;
      *) return 1 ;;
    esac
  done
}

drain() {
  trap '' TERM INT
  # A load balancer takes a moment to stop sending requests.
  sleep "${DRAIN_DELAY_SECONDS:-5}"
  # Callers may still hold a connection, and send their next batch on it. They are served for a while.
  tries=20
  while [ $((tries -= 1)) -gt 0 ]; do
    before=$(answered)
    sleep 1
    is_working || [ "$(answered)" != "$before" ] || break
  done
  echo 'model_config_list {}' >"$config.new" && mv "$config.new" "$config"
  while is_running && ! has_unloaded; do sleep 1; done
  # The last replies may still be on their way out.
  while is_working; do :; done
  kill "$server" 2>/dev/null
  wait "$server"
  exit 0
}

trap drain TERM INT
wait "$server"
