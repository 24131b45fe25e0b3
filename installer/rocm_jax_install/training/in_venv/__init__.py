"""All that runs in the generation's Python, and so all that knows MaxText's and Primus's internals.

`serve` answers the launcher's questions with a module's `answer`. Those in `ranks._SCRIPTS`
are sent to each node, and import nothing of ours but each other.
"""
