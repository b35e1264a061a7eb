"""The `raypar` command.

`main` lists the commands. Each is in the file of its name, except that `worlds` has `status`, `stacks`, `top` and
`stop`. `doctor` is helped by `findings`, `measures` and `recovery`.
"""
