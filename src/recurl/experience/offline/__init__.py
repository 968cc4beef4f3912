"""Experience that the agent did not gather alone: logged episodes, and a teacher's labels."""
