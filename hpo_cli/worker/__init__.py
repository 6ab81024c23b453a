"""The code that runs inside a worker process. At startup it imports only the standard library."""
