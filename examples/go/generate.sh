#!/bin/sh
# Writes the package example/chiasm/v1 under the current folder. PROTOC may name another protoc.
set -e
protos=$(dirname "$0")/../../protos
options=module=example
for file in chiasm/v1/chat.proto chiasm/v1/common.proto; do
  options="$options,M$file=example/chiasm/v1"
done
${PROTOC:-protoc} -I "$protos" --go_out="$options:." --go-grpc_out="$options:." \
  chiasm/v1/chat.proto chiasm/v1/common.proto
