#!/bin/sh
# Asks a Chiasm gateway about a picture, by reflection alone:  grpcurl.sh HOST:PORT PICTURE
grpcurl -plaintext -H "authorization: Bearer $CHIASM_API_KEY" -d @ "$1" chiasm.v1.ChatService/Chat <<EOF
{"max_tokens": 64, "temperature": 0, "messages": [{"role": "user", "content": [
  {"image": {"data": "$(base64 <"$2" | tr -d '\n')"}}, {"text": "What is this?"}]}]}
EOF
