"""Small edits of the user's own source, offered only once a replay has tested them."""
