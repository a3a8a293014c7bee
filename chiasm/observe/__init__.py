"""What an operator sees of a service: logs, metrics, traces and probes."""

# A supervisor tells a child how often it has restarted it, and whose metrics to add to its own.
# They are here so that the launcher need not import gRPC and uvicorn before it starts a service.
RESTARTS_VARIABLE = "_CHIASM_RESTARTS"
MONITORS_VARIABLE = "_CHIASM_MONITORS"
