"""`lorgnette run-batch`: the requests of a file, answered by the routes of the server."""
