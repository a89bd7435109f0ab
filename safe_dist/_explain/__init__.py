"""Read what a dead job left: saved runs, Flight Recorder dumps and logs."""
