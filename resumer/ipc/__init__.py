"""Let the processes of one attempt talk to each other.

Start with `messages.py`, for the lead and the nodes' supervisors. A supervisor and its ranks share the memory of
`status_page.py`, and use the signals of `processes.py`.
"""
