"""The KV store: blocks in files, written behind the step and read ahead of it.

`catalog`, `budget`, `keeper`, `loader` and `store` hold the rules, and do no I/O, so the simulators
run them too. `folder`, `run_file`, `reader` and `disk` put them on a file system.
"""
