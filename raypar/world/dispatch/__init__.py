"""A call's way to the ranks and back.

Start with `call`, which pickles the `arguments` (cut by `splitter`) into a `job`. The `dispatcher` puts jobs in one
order. `transactions` makes sure of the lease and commits what has changed, and the `runner` sends the tasks down the
`channel` and follows the replies.
"""
