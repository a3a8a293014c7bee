"""The encoder service: images in, feature rows out."""
