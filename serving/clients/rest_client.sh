#!/bin/sh
# Tokenizes in the row format, then samples in the column format. Prints one reply after the other.
#
# Usage: sh rest_client.sh 127.0.0.1:8501 gpt2_base_en
set -eu
url="http://$1/v1/models/$2:predict"

curl --silent --show-error --fail-with-body "$url" --data '{
  "signature_name": "tokenize",
  "instances": ["Hello, world"]
}'
echo

# REST fills no defaults, so every option is sent, with one value a row.
curl --silent --show-error --fail-with-body "$url" --data '{
  "signature_name": "generate",
  "inputs": {
    "text": ["Hello, my name is"],
    "max_new_tokens": [8],
    "temperature": [0.8],
    "top_k": [40],
    "top_p": [1.0],
    "repetition_penalty": [1.0],
    "seed": [1],
    "stop": [""]
  }
}'
echo
