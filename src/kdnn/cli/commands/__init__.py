"""One module for each command. A command imports what it needs when it runs, which keeps --help fast."""
