"""Writes processes as files. A renderer decides what each placeholder becomes, and how MPI tasks start."""
