"""The command line, and what its commands run: batch jobs, chat, the load generator and the quantiser."""
