"""Backends start jobs, cancel them and receive their messages. They are independent of the search algorithm."""
