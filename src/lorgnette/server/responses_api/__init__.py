"""/v1/responses, which is a chat in another shape. The server keeps nothing between requests."""
