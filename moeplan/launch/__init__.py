"""From a plan to the files that start it. `exporting.launch_files` is the way in."""
