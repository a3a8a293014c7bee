"""The front process: gRPC, feature fetching and the watchdog. It never loads torch."""
